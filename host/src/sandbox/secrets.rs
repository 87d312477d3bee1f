//! A plugin's secrets, and keeping their values out of everything that the host prints or stores.

use std::collections::BTreeMap;

use aho_corasick::{AhoCorasick, MatchKind};

const MASK: &str = "[secret]";
/// A line of a longer secret that is shorter than this would mask ordinary text.
const SHORTEST_PART: usize = 8;

#[derive(Default)]
pub struct Secrets {
    /// As the manifest has them. A directory has no value of its own, and may have no files.
    names: Vec<String>,
    values: BTreeMap<String, String>,
    finder: Option<AhoCorasick>,
}

impl Secrets {
    pub fn new(names: Vec<String>, values: BTreeMap<String, String>) -> anyhow::Result<Self> {
        // Output is split into lines, and often quotes a value as JSON or as Rust's `{:?}` does.
        let forms = values.values().flat_map(|value| {
            let unquoted = |quoted: String| quoted[1..quoted.len() - 1].to_owned();
            let json = unquoted(serde_json::json!(value).to_string());
            // Redis's Lua and PHP escape slashes too.
            let whole = [value.clone(), json.replace('/', r"\/"), json, unquoted(format!("{value:?}"))];
            value.lines().map(str::trim).filter(|line| line.len() >= SHORTEST_PART).map(str::to_owned).chain(whole)
        });
        let forms: std::collections::BTreeSet<String> = forms.filter(|form| !form.is_empty()).collect();
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&forms)?;
        Ok(Self { names, values, finder: Some(finder).filter(|_| !forms.is_empty()) })
    }

    pub fn has(&self, name: &str) -> bool {
        self.values.contains_key(name) || self.names.iter().any(|known| known == name)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    /// How far past a cut `redact` must see to mask a secret that lies across it.
    pub fn longest(&self) -> usize {
        self.finder.as_ref().map_or(0, AhoCorasick::max_pattern_len)
    }

    /// The first `most` bytes of the text, with secrets masked.
    pub fn redact(&self, text: &[u8], most: usize) -> String {
        let seen = &text[..text.len().min(most + self.longest())];
        let (mut clean, mut from) = (Vec::new(), 0);
        for found in
            self.finder.iter().flat_map(|finder| finder.find_iter(seen)).take_while(|found| found.start() < most)
        {
            clean.extend([&text[from..found.start()], MASK.as_bytes()].concat());
            from = found.end();
        }
        let end = text.len().min(most).max(from);
        clean.extend(&text[from..end]);
        String::from_utf8_lossy(&clean).into_owned() + if end < text.len() { "…" } else { "" }
    }
}

impl std::fmt::Debug for Secrets {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.values.keys()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_with_escaped_slashes_is_masked() {
        let secrets = Secrets::new(Vec::new(), [("key".into(), "ab/cd".into())].into()).unwrap();
        assert_eq!(secrets.redact(br#""ab\/cd""#, 99), r#""[secret]""#);
    }

    #[test]
    fn no_cut_shows_part_of_a_secret() {
        let secrets = Secrets::new(Vec::new(), [("key".into(), "ZQXJ\"ZQXJ".into())].into()).unwrap();
        let text = r#"a ZQXJ"ZQXJ b "ZQXJ\"ZQXJ" c"#;
        assert_eq!(secrets.redact(text.as_bytes(), 99), r#"a [secret] b "[secret]" c"#);
        for most in 0..text.len() {
            assert!(!secrets.redact(text.as_bytes(), most).contains(['Z', 'Q', 'X', 'J']), "{most}");
        }
    }
}
