//! TLS to Redis.

use ondue_tests::process::free_port;
use ondue_tests::servers::Redis;
use ondue_tests::tls::Authority;

use crate::prelude::*;
use crate::topologies::everything_works;

/// Returns its TLS port too. Like any Redis, it asks for a client certificate unless told not to.
fn tls_server(authority: &Authority, certificate: &str, arguments: &str) -> (Redis, u16) {
    let (port, file, ca) = (free_port(), authority.path(certificate), authority.path("ca.pem"));
    let tls = format!("--tls-port {port} --tls-cert-file {file}.pem --tls-key-file {file}.key --tls-ca-cert-file {ca}");
    (Redis::start(&tls.split(' ').chain(arguments.split_whitespace()).collect::<Vec<_>>()), port)
}

fn world_on(server: Redis) -> World {
    let url = server.url();
    World::on(vec![server], url, "ondue")
}

/// Two nodes that announce 127.0.0.1, of which the second has every slot. Returns that one with a URL of the first.
fn tls_cluster(authority: &Authority, certificates: [&str; 2]) -> (World, String, Redis) {
    let settings = "--tls-auth-clients no --cluster-enabled yes --tls-cluster yes";
    let [(first, first_port), (second, second_port)] = certificates.map(|file| tls_server(authority, file, settings));
    second.run(("CLUSTER", "ADDSLOTS", (0..16384).collect::<Vec<_>>()));
    first.run(("CLUSTER", "MEET", "127.0.0.1", second_port));
    let is_formed = |node: &&Redis| node.call::<String>(("CLUSTER", "INFO")).contains("cluster_state:ok");
    until("the Cluster to form", || [&first, &second].iter().all(is_formed));
    (world_on(second), format!("rediss://localhost:{first_port}"), first)
}

#[test]
fn everything_works_with_a_private_authority() {
    let authority = Authority::default();
    let (server, port) = tls_server(&authority, "server", "--tls-auth-clients no");
    let (world, url) = (world_on(server), format!("rediss://localhost:{port}"));
    everything_works(&world, &[("ONDUE_REDIS", &url), ("ONDUE_REDIS_CA", &authority.path("ca.pem"))]);
    assert_has!(world.ondue(&["stats", "--redis", &url]).exits(1).stderr, "certificate");
}

#[test]
fn everything_works_with_a_client_certificate_and_its_absence_is_explained() {
    let authority = Authority::default();
    let (server, port) = tls_server(&authority, "server", "");
    let (world, url) = (world_on(server), format!("rediss://localhost:{port}"));
    let [ca, certificate, key] = ["ca.pem", "name.pem", "name.key"].map(|file| authority.path(file));
    let variables = [("ONDUE_REDIS_CA", &*ca), ("ONDUE_REDIS_CERT", &certificate), ("ONDUE_REDIS_KEY", &key)];
    everything_works(&world, &[&[("ONDUE_REDIS", &*url)], &variables[..]].concat());

    let stats = |more: &[&str]| world.ondue(&[&["stats", "--redis", &url, "--redis-ca", &ca], more].concat());
    assert_has!(stats(&[]).exits(1).stderr, "--redis-cert");
    assert_has!(stats(&["--redis-cert", &certificate]).exits(1).stderr, "name.pem", "private key");
    assert_has!(stats(&["--redis-cert", "absent.pem"]).exits(1).stderr, "client certificate absent.pem");
    assert_has!(stats(&["--redis-key", &key]).exits(1).stderr, "needs its certificate");
    assert_has!(world.ondue(&["stats", "--redis-cert", &certificate]).exits(1).stderr, "rediss://");
    world.write("both.pem", [&certificate, &key].map(|file| std::fs::read(file).unwrap()).concat());
    stats(&["--redis-cert", "both.pem"]).exits(0);
}

#[test]
fn a_renewed_client_certificate_needs_no_restart() {
    let (authority, next) = (Authority::default(), Authority::default());
    let (server, port) = tls_server(&authority, "server", "");
    let (world, url) = (world_on(server), format!("rediss://localhost:{port}"));
    let issue = |by: &Authority| {
        world.write("client.pem", ["name.pem", "name.key"].map(|file| std::fs::read(by.path(file)).unwrap()).concat());
    };
    issue(&authority);
    world.plugin("probe", "probe", "");
    let _daemon =
        world.daemon(&["--redis", &url, "--redis-ca", &authority.path("ca.pem"), "--redis-cert", "client.pem"]);
    issue(&next);
    world.redis().run(("CONFIG", "SET", "tls-ca-cert-file", next.path("ca.pem")));
    world.redis().run(("CLIENT", "KILL", "TYPE", "normal"));
    world.run(probe(json!([])), State::Done);
}

#[test]
fn a_cluster_that_announces_addresses_is_verified_against_the_urls_host_or_the_address() {
    let authority = Authority::default();
    for certificates in [["name", "name"], ["name", "address"]] {
        let (world, url, _first) = tls_cluster(&authority, certificates);
        everything_works(&world, &[("ONDUE_REDIS", &url), ("ONDUE_REDIS_CA", &authority.path("ca.pem"))]);
    }
}

#[test]
fn an_error_names_the_node_that_was_dialled() {
    let authority = Authority::default();
    let (world, url, _first) = tls_cluster(&authority, ["address", "name"]);
    let (url, ca) = (url.replace("localhost", "127.0.0.1"), authority.path("ca.pem"));
    let (_, port): (String, u16) = world.redis().call(("CONFIG", "GET", "tls-port"));
    let stats = world.ondue(&["stats", "--redis", &url, "--redis-ca", &ca]).exits(1);
    assert_has!(stats.stderr, format!("Redis at 127.0.0.1:{port}"), "not valid for name");
}
