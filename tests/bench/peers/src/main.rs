//! BullMQ for Rust and apalis-redis, measured as the benchmark measures ondue. It prints a rate.
//! Usage: `peers PORT MODE COUNT CONCURRENCY-OR-BATCH < PARAM`

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use apalis::prelude::*;
use apalis_redis::{Config, RedisStorage};
use serde_json::Value;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

static RAN: AtomicUsize = AtomicUsize::new(0);

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [port, mode, count, setting] = arguments.as_slice() else { return Err("four arguments".into()) };
    let (url, param) = (format!("redis://127.0.0.1:{port}"), serde_json::from_reader(std::io::stdin().lock())?);
    let (count, setting) = (count.parse()?, setting.parse()?);
    let took = match mode.as_str() {
        "bullmq-add" => bullmq(url, param, count, None).await?,
        "bullmq-drain" => bullmq(url, param, count, Some(setting)).await?,
        "apalis-add" => apalis(url, param, count, None).await?,
        "apalis-drain" => apalis(url, param, count, Some(setting)).await?,
        _ => return Err("an unknown mode".into()),
    };
    println!("{}", count as f64 / took.as_secs_f64());
    Ok(())
}

/// How many tasks go in one bulk. A thousand large ones would outlast a client's timeout.
fn bulk_size(param: &Value) -> usize {
    10_000_000_usize.div_ceil(param.to_string().len()).min(1000)
}

async fn all_ran(count: usize) {
    while RAN.load(Relaxed) < count {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// Times the adding, or with a concurrency the draining.
async fn bullmq(url: String, param: Value, count: usize, concurrency: Option<usize>) -> Result<Duration> {
    let connection = bullmq::options::RedisConnectionOptions { url, ..Default::default() };
    let options = bullmq::QueueOptions { connection: connection.clone(), ..Default::default() };
    let queue = bullmq::Queue::with_options("bench", options).await?;
    let (bulk, began) = (bulk_size(&param), Instant::now());
    for added in (0..count).step_by(bulk) {
        queue
            .add_bulk((added..count.min(added + bulk)).map(|_| bullmq::BulkJob::new("noop", &param)).collect())
            .await?;
    }
    let Some(concurrency) = concurrency else { return Ok(began.elapsed()) };

    let processor: bullmq::worker::ProcessorFn = Arc::new(|_, _| {
        RAN.fetch_add(1, Relaxed);
        Box::pin(async { Ok(Value::Null) })
    });
    let remove_on_complete = Some(bullmq::types::RemoveOnFinish::Bool(true));
    let options = bullmq::WorkerOptions { connection, concurrency, remove_on_complete, ..Default::default() };
    let began = Instant::now();
    let _worker = bullmq::Worker::with_options("bench", processor, options).await?;
    all_ran(count).await;
    while queue.get_job_counts().await.map(|counts| counts.active + counts.waiting + counts.failed)? > 0 {}
    Ok(began.elapsed())
}

/// Times the adding, or with a batch size the draining, until the last task is in the done set.
async fn apalis(url: String, param: Value, count: usize, batch: Option<usize>) -> Result<Duration> {
    let mut connection = apalis_redis::connect(url).await?;
    let config = Config::default().queue("bench").lock_tasks(false).emit_events(false).batch_size(batch.unwrap_or(100));
    let done_set = config.done_jobs_set();
    let mut storage = RedisStorage::new(connection.clone()).with_config(config);
    let (bulk, began) = (bulk_size(&param), Instant::now());
    for added in (0..count).step_by(bulk) {
        storage.push_bulk(vec![param.clone(); bulk.min(count - added)]).await?;
    }
    if batch.is_none() {
        return Ok(began.elapsed());
    }

    async fn noop(_: Value) {
        RAN.fetch_add(1, Relaxed);
    }
    let began = Instant::now();
    tokio::spawn(WorkerBuilder::new("bench").backend(storage).build(noop).run());
    all_ran(count).await;
    while redis::cmd("SCARD").arg(&done_set).query_async::<usize>(&mut connection).await? < count {}
    Ok(began.elapsed())
}
