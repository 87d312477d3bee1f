//! Making one Redis script of a Lua file and the modules that it requires, since Redis has no `require` of its own.

/// Each module's name and source.
macro_rules! modules {
    ($($name:literal)*) => { &[$(($name, include_str!(concat!("lua/modules/", $name, ".lua")))),*] };
}

const MODULES: &[(&str, &str)] = modules![
    "adding" "changes"
    "attempts" "by_id" "call" "claiming" "claims" "clock" "counts" "due" "effects" "failures" "finish" "finished_ids"
    "history" "holds" "input" "intake" "keys" "lanes" "lines" "meta" "rates" "record" "resends" "state" "status"
    "store" "streams" "tasks" "waiters" "waiting"
];

const REQUIRE: (&str, &str) = ("require", include_str!("lua/require.lua"));

pub(super) struct Bundle {
    pub script: redis::Script,
    /// The names that its files give to `keys.fixed`.
    pub keys: Vec<&'static str>,
    /// Each file's name and source, in the script's order.
    files: Vec<(&'static str, &'static str)>,
}

/// The quoted argument of each call that starts with `opening`.
fn arguments(source: &'static str, opening: &'static str) -> impl Iterator<Item = &'static str> {
    source.split(opening).skip(1).filter_map(|rest| rest.split('\'').next())
}

/// Adds a file after all that it requires.
fn add_file(files: &mut Vec<(&'static str, &'static str)>, file: (&'static str, &'static str)) {
    for name in arguments(file.1, "require('") {
        if files.iter().all(|(added, _)| *added != name) {
            add_file(files, *MODULES.iter().find(|(known, _)| *known == name).expect("a module in MODULES"));
        }
    }
    files.push(file);
}

impl Bundle {
    pub fn new(name: &'static str, source: &'static str) -> Self {
        let mut files = vec![REQUIRE];
        add_file(&mut files, (name, source));
        let mut keys: Vec<_> = files.iter().flat_map(|(_, source)| arguments(source, "keys.fixed('")).collect();
        keys.sort_unstable();
        keys.dedup();

        // A function for each module keeps its locals to itself. It adds no line, so each line is one of some file.
        let mut text = REQUIRE.1.to_owned();
        for (name, source) in &files[1..files.len() - 1] {
            text += &format!("function loaders.{name}() {source} end ");
        }
        Self { script: redis::Script::new(&(text + source)), keys, files }
    }

    /// Rewrites each place that an error of Redis's names, such as `user_script:412`, as a file and its line, and
    /// the script's hash as its name.
    pub fn explain(&self, error: &str) -> String {
        let error = error.replace(self.script.get_hash(), self.files.last().map_or("", |(name, _)| name));
        let mut parts = error.split("user_script:");
        let mut explained = parts.next().unwrap_or_default().to_owned();
        for part in parts.map(str::trim_start) {
            let (line, rest) = part.split_at(part.find(|c: char| !c.is_ascii_digit()).unwrap_or(part.len()));
            explained += &self.locate(line.parse().unwrap_or(0));
            explained += rest;
        }
        explained
    }

    fn locate(&self, mut line: usize) -> String {
        for (name, source) in &self.files {
            match source.lines().count() {
                lines if line > lines => line -= lines,
                _ => return format!("{name}.lua:{line}"),
            }
        }
        format!("user_script:{line}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_comes_once_and_before_its_users_and_brings_its_keys() {
        let bundle = Bundle::new("main", "local a = require('counts')\nlocal b = require('store')\n");
        let names: Vec<_> = bundle.files.iter().map(|(name, _)| *name).collect();
        assert_eq!((names, bundle.keys), (vec!["require", "input", "keys", "store", "counts", "main"], vec!["counts"]));
    }
}
