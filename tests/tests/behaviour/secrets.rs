//! Secrets reach the guest, and nowhere else.

use crate::prelude::*;

#[test]
fn a_secrets_value_is_in_no_log_error_or_report() {
    let world = World::default();
    world.write("pem", "-----BEGIN hunter KEY-----\nhunter\"quoted\"\nhunter-last-line\n");
    world.plugin("probe", "probe", "[secrets]\nvariable = { env = \"HOOK_KEY\" }\nlines = { file = \"../pem\" }");
    let daemon = world.daemon_from(world.command(&["run", "--log-level", "debug"]).env("HOOK_KEY", "hunter2"));
    assert_eq!(
        world.ask(json!([["secret_length", "variable"], ["secret_length", "lines"], ["secret_length", "x"]])),
        json!([7, 58, null])
    );
    for name in ["variable", "lines"] {
        assert_eq!(error(&world.run(probe(json!([["leak_secret", name]])), State::Dead)), "failed with [secret]");
    }
    world.write("plugins/careless.toml", "[secrets]\nkey = \"hunter2\"");
    world.wait_for_plugin(&daemon, "careless", |plugin| {
        plugin.error.as_ref().is_some_and(|error| error.contains("never the value itself"))
    });
    let everything =
        [daemon.log(), world.ondue(&["list", "--json"]).stdout, world.ondue(&["plugins", "--json"]).stdout].concat();
    assert!(!everything.contains("hunter"), "{everything}");
    assert_has!(everything, "logged [secret]");
}

#[test]
fn a_missing_secret_stops_the_plugin_from_loading_until_it_is_there() {
    let world = World::default();
    world.plugin("probe", "probe", "[secrets]\nsigning_key = { file = \"../key\" }");
    world.plugin("other", "probe", "[secrets]\ntoken = { env = \"NOT_SET_ANYWHERE\" }");
    let daemon = world.daemon(&["--scan-interval", "50ms"]);
    assert_logs!(
        daemon,
        "the secret signing_key is missing",
        "the secret token is missing: the variable NOT_SET_ANYWHERE"
    );
    let id = world.add(probe(json!([["secret_length", "signing_key"]])));
    assert_eq!(world.show(&id).waiting, Some(Waiting::NoPlugin));
    world.write("key", "\u{feff}12345\r\n");
    assert_eq!(result(&world.wait_for(&id, State::Done)), json!([5]));
}

#[test]
fn a_directory_of_secrets_changes_without_a_restart() {
    let world = World::default();
    world.write("keys/acme", "one");
    world.write("keys/empty", "");
    world.write("outside", "not a tenant's");
    world.plugin("probe", "probe", "[secrets]\nkeys = { dir = \"../keys\" }");
    let _daemon = world.daemon(&["--scan-interval", "50ms"]);
    let lengths = || {
        world.ask(json!([
            ["secret_length", "keys/acme"],
            ["secret_length", "keys/new"],
            ["secret_length", "keys/../outside"]
        ]))
    };
    assert_eq!(lengths(), json!([3, null, null]));
    std::fs::write(world.path("keys/acme"), "longer").unwrap();
    world.write("keys/new", "four");
    until("the new keys", || lengths() == json!([6, 4, null]));
    std::fs::remove_file(world.path("keys/acme")).unwrap();
    until("the key to go", || lengths() == json!([null, 4, null]));
}
