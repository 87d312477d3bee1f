//! Refusing a guest's statement that would end its transaction early, or outlast it.
//!
//! Both servers take only one statement at a time from a prepared one, so its first words tell what it is.

use super::{Dialect, Error};

/// On MySQL any other statement may commit, as DDL does, and a stored procedure may run one.
const SAFE_ON_MYSQL: [&str; 16] = [
    "SELECT",
    "INSERT",
    "UPDATE",
    "DELETE",
    "REPLACE",
    "WITH",
    "VALUES",
    "TABLE",
    "DO",
    "SHOW",
    "EXPLAIN",
    "DESCRIBE",
    "DESC",
    "SAVEPOINT",
    "RELEASE",
    "SET",
];
/// With a word that starts like one of these, a `SET` on MySQL commits, runs another statement, outlasts the session, or
/// changes how values are read.
const UNSAFE_IN_SET: [&str; 11] = [
    "AUTOCOMMIT",
    "STATEMENT",
    "PASSWORD",
    "ROLE",
    "GLOBAL",
    "PERSIST",
    "RESOURCE",
    "NAMES",
    "CHARSET",
    "CHARACTER",
    "TIME_ZONE",
];
/// These belong to the session, or leave the protocol.
const UNSAFE_ON_POSTGRES: [&str; 7] = ["PREPARE", "EXECUTE", "DEALLOCATE", "DISCARD", "LISTEN", "LOAD", "COPY"];

pub(super) fn check(dialect: Dialect, statement: &str) -> Result<(), Error> {
    if statement.contains('\0') {
        return Err(Error::refusal("22021", "a statement cannot hold a NUL character: bind that value as bytes"));
    }
    let mut rest = statement;
    let mut next_word = || next_word(dialect, &mut rest);
    let first = next_word();
    let is_among = |words: &[&str]| words.iter().any(|word| word.eq_ignore_ascii_case(first));
    if first.is_empty() {
        return Err(Error::refusal("42601", "a statement must start with a keyword, such as SELECT"));
    } else if is_among(&["ROLLBACK"]) && [next_word(), next_word()].iter().any(|word| word.eq_ignore_ascii_case("TO")) {
        return Ok(());
    }
    let unsafe_here = |why| Err(Error::refusal("0A000", format_args!("{} is refused, as {why}", first.to_uppercase())));
    if is_among(&["BEGIN", "START", "COMMIT", "END", "ROLLBACK", "ABORT", "XA"]) {
        let why = "an attempt is one transaction, which ondue commits when it is done: to undo a part, use SAVEPOINT";
        return Err(Error::refusal("25000", format_args!("{} is refused, as {why}", first.to_uppercase())));
    }
    match dialect {
        Dialect::Postgres if is_among(&UNSAFE_ON_POSTGRES) => {
            unsafe_here("it would act on the connection, which other tasks use too")
        }
        Dialect::Mysql if !is_among(&SAFE_ON_MYSQL) => {
            unsafe_here("on MySQL it may commit before the attempt is done: only queries and changes of rows are safe")
        }
        Dialect::Mysql if is_among(&["SET"]) => {
            // One `@` makes a word a variable of the user's. Digits may be the version in a comment that is run.
            let text = statement.to_ascii_uppercase().replace("@@", " ");
            let mut words = text.split(|c: char| !c.is_ascii_alphabetic() && !"_@".contains(c));
            match words.find(|word| UNSAFE_IN_SET.iter().any(|start| word.starts_with(start))) {
                Some(word) => unsafe_here(&format!("with {word} it could commit, or change more than this attempt")),
                None => Ok(()),
            }
        }
        _ => Ok(()),
    }
}

/// For a statement on MySQL that has passed [`check`].
pub(super) fn is_about_savepoint(mut statement: &str) -> bool {
    let first = next_word(Dialect::Mysql, &mut statement);
    ["SAVEPOINT", "RELEASE", "ROLLBACK"].iter().any(|word| word.eq_ignore_ascii_case(first))
}

/// Skips white space, comments and opening parentheses, and takes a word. It is empty where anything else comes first.
fn next_word<'a>(dialect: Dialect, rest: &mut &'a str) -> &'a str {
    let is_mysql = dialect == Dialect::Mysql;
    loop {
        *rest = rest.trim_start_matches(|c: char| c.is_ascii_whitespace() || c == '(');
        if rest.starts_with("--") || (is_mysql && rest.starts_with('#')) {
            *rest = rest.trim_start_matches(|c| c != '\n' && (is_mysql || c != '\r'));
        // MySQL runs what is in a comment that starts with `/*!`, and MariaDB also with `/*M!`.
        } else if rest.starts_with("/*") && !(is_mysql && (rest.starts_with("/*!") || rest.starts_with("/*M!"))) {
            *rest = after_comment(rest, !is_mysql);
        } else {
            let length = rest.find(|c: char| !c.is_alphanumeric() && !"_$".contains(c)).unwrap_or(rest.len());
            let word;
            (word, *rest) = rest.split_at(length);
            return word;
        }
    }
}

fn after_comment(text: &str, may_nest: bool) -> &str {
    let (mut depth, mut at) = (1, 2);
    while depth > 0 && at < text.len() {
        match &text.as_bytes()[at..] {
            [b'*', b'/', ..] => (depth, at) = (depth - 1, at + 2),
            [b'/', b'*', ..] if may_nest => (depth, at) = (depth + 1, at + 2),
            _ => at += 1,
        }
    }
    &text[at..]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn comments_are_read_as_each_server_reads_them() {
        let passes = |statement| [Dialect::Postgres, Dialect::Mysql].map(|dialect| check(dialect, statement).is_ok());
        assert_eq!(passes("/* /* */ SELECT */ COMMIT"), [false, true]);
        assert_eq!(passes("/* /* */ COMMIT */ SELECT 1"), [true, false]);
        assert_eq!(passes("/*! COMMIT -- */ SELECT 1"), [true, false]);
        assert_eq!(passes("-- \rCOMMIT --\nSELECT 1"), [false, true]);
        assert_eq!(passes(";COMMIT"), [false, false]);
        assert_eq!(passes("rollback work to a"), [true, true]);
        assert_eq!(passes("ROLLBACK -- TO a"), [false, false]);
        assert_eq!(passes("CREATE TABLE t (a int)"), [true, false]);
        assert_eq!(passes("SET @a = 1, autocommit = 1"), [true, false]);
        assert_eq!(passes("SET /*!50000autocommit = 1 */"), [true, false]);
        assert_eq!(passes("SET@@time_zone = '+01:00'"), [true, false]);
        assert_eq!(passes("SET @role = CAST(1 AS CHAR)"), [true, true]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_space_or_comment_hides_a_commit_or_refuses_a_query(before in r"([ \t\r\n]|-- [a-zé;*/ ]{0,9}\n|/\* [a-zé;\n -]{0,9}\*/){0,6}") {
            for dialect in [Dialect::Postgres, Dialect::Mysql] {
                prop_assert_eq!(check(dialect, &format!("{before}cOmmit")).unwrap_err().sqlstate, "25000");
                prop_assert_eq!(check(dialect, &format!("{before}(select 1)")), Ok(()));
            }
        }
    }
}
