//! The loop that looks at what falls due soon, and cues the others.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, watch};

use super::Served;
use crate::queue::watch::Watch;
use crate::queue::{self, persist};
use crate::registry::Plugins;

/// With every wake-up lost, this bounds how late a task added at short notice is.
const POLL: Duration = Duration::from_millis(100);
const LONGEST_REST: Duration = Duration::from_millis(10);

pub(super) async fn run(served: Arc<Served>, mut plugins: watch::Receiver<Arc<Plugins>>) -> queue::Result<()> {
    let worker = &served.worker;
    let watch = Mutex::new(Watch::new(&worker.queue));
    let mut last_glance = Instant::now();
    loop {
        let asked = Instant::now();
        let glance =
            persist("look for due tasks", || async { watch.lock().await.glance(worker.clock.now_ms()).await }).await?;
        let answered = Instant::now();
        worker.clock.observe(glance.now_us, asked, answered);
        served.glanced_ms.store((answered - served.began).as_millis() as u64, Relaxed);

        let loaded = plugins.borrow_and_update().clone();
        for (executor, due_ms) in glance.heads.iter().filter(|(executor, _)| loaded.serving(executor).is_some()) {
            worker.agenda.expect(executor, *due_ms);
        }
        served.intake.set(glance.incoming_ms);
        served.cron.set(glance.cron_ms);
        worker.stop_cancelled(&glance.stops);

        // A stream of writes must not keep Redis busy with glances, but a lone one is looked at at once.
        let rest = ((answered - asked) * 8).min(LONGEST_REST);
        if asked - std::mem::replace(&mut last_glance, answered) < rest.max(Duration::from_millis(3)) {
            tokio::time::sleep(rest).await;
        }
        let watch = watch.lock().await;
        tokio::select! {
            () = watch.changed() => {}
            () = tokio::time::sleep(POLL) => {}
            Ok(()) = plugins.changed() => {}
        }
    }
}
