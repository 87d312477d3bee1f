//! What a queue costs does not grow with how many executors it has seen.

use crate::prelude::*;

/// How many commands Redis runs, in scripts too, and how many bytes it sends, while `work` goes on.
fn cost_of(world: &World, work: impl FnOnce()) -> [u64; 2] {
    let totals =
        || ["total_commands_processed", "total_net_output_bytes"].map(|name| world.redis().info::<u64>(name).unwrap());
    let before = totals();
    work();
    let after = totals();
    [after[0] - before[0], after[1] - before[1]]
}

#[test]
fn an_executor_whose_tasks_are_gone_leaves_no_name_to_watch() {
    let world = World::default();
    world.add_all((0..600).map(|n| task(&format!("e{n}"), json!(0)).id(n.to_string()).expires(ms(1))));
    (0..10).for_each(|n| _ = block_on(world.queue.cancel(&n.to_string())).unwrap());
    world.ondue(&["delete", "--state", "scheduled", "--match", "1"]).exits(0);
    let _daemon = world.daemon(&[]);
    world.drain();
    assert!(!world.redis().call::<bool>(("EXISTS", world.key("heads"))));
}

#[test]
fn a_daemon_does_not_read_the_names_of_thousands_of_executors_that_it_does_not_serve() {
    let world = World::default();
    world.plugin("probe", "probe", "");
    world.add_all((0..20_000).map(|n| task(&format!("e{n}"), json!(0)).due(When::AtMs(1))));
    let _daemon = world.daemon(&[]);
    let [_, bytes] = cost_of(&world, || (0..5).for_each(|_| _ = world.run(probe(json!([])).due(ms(50)), State::Done)));
    // One reading of all the names has over 300 kB.
    assert!(bytes < 300_000, "{bytes} bytes");
}

#[test]
fn listing_costs_by_its_tasks_and_executors_and_not_by_their_product() {
    let world = World::default();
    let due = |n: u64| When::AtMs(4_000_000_000_000 + n * 7919 % 5000);
    world.add_all((0..10_000).map(|n| task(&format!("e{}", n % 2500), json!(0)).due(due(n))));
    let mut listed = Vec::new();
    let [commands, _] = cost_of(&world, || listed = world.list(State::Scheduled));
    assert!(listed.len() == 10_000 && listed.is_sorted_by(|a, b| (a.due_ms, &a.id) < (b.due_ms, &b.id)));
    assert!(commands < 20_000, "{commands} commands");

    // A cursor that has been text goes on from the same place.
    let filter = ondue::Filter::default();
    let first = block_on(world.queue.list(&filter, ondue::Cursor::default(), 700)).unwrap();
    let second = block_on(world.queue.list(&filter, first.next.unwrap().to_string().parse().unwrap(), 700)).unwrap();
    assert!(second.tasks.iter().map(|task| &task.id).eq(listed[700..1400].iter().map(|task| &task.id)));
}
