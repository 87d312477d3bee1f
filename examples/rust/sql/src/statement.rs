//! Finding each `:name` in a statement, by the dialect's own rules for quotes and comments.

use ondue_sdk::sql::Dialect;

#[derive(Debug, PartialEq)]
pub struct Statement {
    /// With the dialect's placeholders.
    pub text: String,
    /// The field for each placeholder.
    pub names: Vec<String>,
    /// The fields that stand directly in an `IN (...)`.
    pub listed: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// White space or a comment.
    Blank,
    /// A word, a number, something quoted or a closing bracket. A colon right after one is a slice's, as in `a[1:n]`.
    Operand,
    Parameter,
    Symbol,
}

impl Statement {
    /// An error goes on from the words "config statement".
    pub fn parse(written: &str, dialect: Dialect) -> Result<Self, String> {
        let mut statement = Self { text: String::new(), names: Vec::new(), listed: Vec::new() };
        let (mut rest, mut previous) = (written, Kind::Blank);
        let (mut begun, mut ended) = (false, false);
        let (mut last_token, mut is_in_list) = ("", false);
        while !rest.is_empty() {
            let (kind, length) = next_token(rest, previous, dialect)?;
            let token;
            (token, rest) = rest.split_at(length);
            previous = kind;
            if kind != Kind::Blank {
                if !begun && !token.starts_with(|c: char| c.is_ascii_alphabetic() || c == '(') {
                    return Err("must be one string of SQL, starting with a word such as UPDATE".into());
                }
                if ended {
                    return Err("has more after its semicolon, and only one statement can run".into());
                }
                (begun, ended) = (true, token == ";");
                if matches!(token, "(" | ")") || token.eq_ignore_ascii_case("SELECT") {
                    is_in_list = token == "(" && last_token.eq_ignore_ascii_case("IN");
                } else if is_in_list && kind == Kind::Parameter {
                    statement.listed.push(token[1..].into());
                }
                last_token = token;
            }
            match kind {
                Kind::Parameter => statement.add_placeholder(&token[1..], dialect),
                _ if ended => {}
                _ => statement.text.push_str(token),
            }
        }
        if begun { Ok(statement) } else { Err("is empty".into()) }
    }

    fn add_placeholder(&mut self, name: &str, dialect: Dialect) {
        let earlier = self.names.iter().position(|known| known == name).filter(|_| dialect == Dialect::Postgres);
        let at = earlier.unwrap_or_else(|| {
            self.names.push(name.into());
            self.names.len() - 1
        });
        match dialect {
            Dialect::Postgres => self.text.push_str(&format!("${}", at + 1)),
            Dialect::Mysql => self.text.push('?'),
        }
    }
}

/// The kind and length of the token that `text` starts with.
fn next_token(text: &str, previous: Kind, dialect: Dialect) -> Result<(Kind, usize), String> {
    use Dialect::{Mysql, Postgres};
    let line = |ends: &[char]| text.find(ends).unwrap_or(text.len());
    let open = |what: &str| format!("has a {what} that is never closed");
    let quoted = |length: Option<usize>| length.map(|length| (Kind::Operand, length)).ok_or_else(|| open("quote"));
    let positional = |mark: &str| format!("has the parameter {mark}: write :name, for a field of the param");
    Ok(match (dialect, text.as_bytes()) {
        (_, [space, ..]) if space.is_ascii_whitespace() => (Kind::Blank, 1),
        (Postgres, [b'-', b'-', ..]) => (Kind::Blank, line(&['\n', '\r'])),
        // On MySQL, `1--1` is a subtraction.
        (Mysql, [b'#', ..] | [b'-', b'-'] | [b'-', b'-', ..=b' ', ..]) => (Kind::Blank, line(&['\n'])),
        (_, [b'/', b'*', ..]) => (Kind::Blank, comment_length(text, dialect).ok_or_else(|| open("comment"))?),

        (Postgres, [b'e' | b'E', b'\'', ..]) => quoted(escape_string_length(text))?,
        (Postgres, [b'\'' | b'"', ..]) | (Mysql, [b'`', ..]) => quoted(quote_length(text, false))?,
        (Mysql, [b'\'' | b'"', ..]) => quoted(quote_length(text, true))?,

        (Postgres, [b'$', b'0'..=b'9', ..]) => return Err(positional(&text[..=name_length(&text[1..])])),
        (Mysql, [b'?', ..]) => return Err(positional("?")),
        (Postgres, [b'$', ..]) if text[1 + name_length(&text[1..])..].starts_with('$') => {
            let (tag, body) = text.split_at(name_length(&text[1..]) + 2);
            quoted(body.find(tag).map(|length| length + 2 * tag.len()))?
        }

        (_, [b':', b':', ..]) => (Kind::Symbol, 2),
        (_, [b':', first, ..]) if is_in_name(*first) && !first.is_ascii_digit() => match previous {
            Kind::Operand | Kind::Parameter => (Kind::Symbol, 1),
            Kind::Blank | Kind::Symbol => (Kind::Parameter, 1 + name_length(&text[1..])),
        },
        // Inside a word, a dollar sign starts neither a quote nor a parameter.
        (_, [first, ..]) if is_in_name(*first) => {
            (Kind::Operand, text.bytes().take_while(|byte| is_in_name(*byte) || *byte == b'$').count())
        }
        (_, [b')' | b']', ..]) => (Kind::Operand, 1),
        _ => (Kind::Symbol, 1),
    })
}

/// Both dialects take any character outside ASCII for a letter.
fn is_in_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || !byte.is_ascii()
}

fn name_length(text: &str) -> usize {
    text.bytes().take_while(|byte| is_in_name(*byte)).count()
}

/// Up to and with the mark that closes the one that `text` starts with. A doubled mark closes nothing.
fn quote_length(text: &str, backslash_escapes: bool) -> Option<usize> {
    let (bytes, mut at) = (text.as_bytes(), 1);
    loop {
        at += match *bytes.get(at)? {
            b'\\' if backslash_escapes => 2,
            byte if byte != bytes[0] => 1,
            _ if bytes.get(at + 1) == Some(&bytes[0]) => 2,
            _ => return Some(at + 1),
        };
    }
}

/// PostgreSQL's `E'...'`. A string that follows it with only white space and `--` comments between, a line break
/// among them, is more of the same string and has its escapes.
fn escape_string_length(text: &str) -> Option<usize> {
    let mut next = &text[1..];
    loop {
        let after = &next[quote_length(next, true)?..];
        next = after.trim_ascii_start();
        while next.starts_with("--") {
            next = next.trim_start_matches(|c| c != '\n' && c != '\r').trim_ascii_start();
        }
        if !(next.starts_with('\'') && after[..after.len() - next.len()].contains(['\n', '\r'])) {
            return Some(text.len() - after.len());
        }
    }
}

/// Only PostgreSQL's comments nest.
fn comment_length(text: &str, dialect: Dialect) -> Option<usize> {
    let (mut depth, mut at) = (1, 2);
    while depth > 0 {
        (depth, at) = match text.as_bytes().get(at..at + 2)? {
            b"*/" => (depth - 1, at + 2),
            b"/*" if dialect == Dialect::Postgres => (depth + 1, at + 2),
            _ => (depth, at + 1),
        };
    }
    Some(at)
}

#[cfg(test)]
pub mod tests {
    use Dialect::{Mysql, Postgres};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    pub fn seeded() -> ProptestConfig {
        let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().expect("SEED is a number"));
        ProptestConfig { rng_seed: RngSeed::Fixed(seed), failure_persistence: None, ..ProptestConfig::default() }
    }

    /// Pieces of SQL that have no parameter, however much they look it.
    fn decoys(dialect: Dialect) -> Vec<&'static str> {
        let shared = ["':a'", "'it''s :a; ?'", r#"":a"" $1""#, "/* :a ' */", "/*/ :a */", "-- :a '\n", "a$1", "é:a"];
        let own: &[&str] = match dialect {
            Postgres => &[
                r"'\'",
                r"E'\' :a'",
                r"e'''\' :a'",
                "E'' -- '\n '\\' :a'",
                r"date'\'",
                "$$ :a ' $$",
                "$é$ $$ :a $é$",
                "a$b$",
                "/* /* */ :a */",
                "--:a\r",
                "a::text",
                "a :: text",
                "f(a :=b)",
                "a[1:n][lo:hi][f(x):n][: n][:2]",
                "a ? 'k' ?| b # c",
            ],
            Mysql => &[r"'\' :a'", r#""\" :a""#, r"`:a``\`", "# :a '\n", "/* /* :a */", "@a:=1", "@a :=b", "$1", "$$"],
        };
        [&shared, own].concat()
    }

    #[test]
    fn names_become_the_placeholders_of_the_dialect() {
        for (dialect, written, text, names) in [
            (Postgres, "SELECT :a,:b_2,(:a)", "SELECT $1,$2,($1)", &["a", "b_2"][..]),
            (Mysql, "SELECT :a,:b_2,(:a)", "SELECT ?,?,(?)", &["a", "b_2", "a"]),
            (Postgres, "SELECT :a::int, f(x:=:订单)", "SELECT $1::int, f(x:=$2)", &["a", "订单"]),
            (Postgres, "SELECT ARRAY[:a], v[:a : :b], v[:a:n]", "SELECT ARRAY[$1], v[$1 : $2], v[$1:n]", &["a", "b"]),
            (Postgres, "SELECT 1--:a", "SELECT 1--:a", &[]),
            (Mysql, "SELECT 1--:a", "SELECT 1--?", &["a"]),
            (Mysql, "/* first */ SELECT :a; -- last\n", "/* first */ SELECT ?", &["a"]),
        ] {
            let names = names.iter().map(ToString::to_string).collect();
            assert_eq!(
                Statement::parse(written, dialect),
                Ok(Statement { text: text.into(), names, listed: Vec::new() })
            );
        }
    }

    #[test]
    fn what_could_never_run_is_refused() {
        for (dialect, written, reason) in [
            (Postgres, "SELECT :a, $12", "has the parameter $12:"),
            (Mysql, "SELECT :a, ?", "has the parameter ?:"),
            (Postgres, "SELECT 1; SELECT 2", "only one statement"),
            (Postgres, " -- nothing", "is empty"),
            (Postgres, r#"["SELECT 1"]"#, "must be one string"),
            (Postgres, "SELECT $a$ $b$", "quote that is never closed"),
            (Mysql, r"SELECT '\'", "quote that is never closed"),
            (Postgres, "SELECT /* /* */", "comment that is never closed"),
        ] {
            let error = Statement::parse(written, dialect).unwrap_err();
            assert!(error.contains(reason), "{written}: {error}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn only_real_parameters_are_replaced(picks in prop::collection::vec(any::<prop::sample::Index>(), 0..12)) {
            for (dialect, placeholder) in [(Postgres, "$1"), (Mysql, "?")] {
                let mut pieces = vec!["SELECT"];
                let decoys = decoys(dialect);
                pieces.extend(picks.iter().map(|pick| *pick.get(&decoys)));
                let parsed = Statement::parse(&pieces.join(" :p "), dialect).unwrap();
                prop_assert_eq!(parsed.text, pieces.join(&format!(" {placeholder} ")));
                prop_assert!(parsed.names.iter().all(|name| name == "p"));
            }
        }

        #[test]
        fn any_text_is_refused_or_kept_but_for_its_parameters(tail in "[-:'\"`$\\\\/*#eé1\\[\\]\n ]{0,24}") {
            let written = format!("SELECT {tail}");
            for parsed in [Postgres, Mysql].into_iter().filter_map(|dialect| Statement::parse(&written, dialect).ok()) {
                prop_assert_eq!(parsed.text == written, parsed.names.is_empty());
            }
        }
    }
}
