//! Following what the Sentinels say of a primary.
//!
//! In a planned failover the old primary closes no connection, and takes writes for ten more seconds, all of which are
//! then lost. So an answer counts only if the Sentinels have just said that its server is the primary and that none of
//! them has begun to replace it. They are asked, not subscribed to: silence would not prove that nothing has changed.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use redis::aio::MultiplexedConnection;
use redis::{RedisError, RedisResult};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::endpoint::{Endpoint, Node, with_timeout};

/// A Sentinel shows a failover at least two of its ticks, of over 50 ms each, before it promotes a replica.
const FRESH_FOR: Duration = Duration::from_millis(100);
const ASK_EVERY: Duration = Duration::from_millis(50);
/// The asking goes on this long after a call, so that a busy client never waits for it and an idle one costs nothing.
const LINGER: Duration = Duration::from_millis(250);
/// A Sentinel that takes longer is not waited for again until it has answered.
const LATE_AFTER: Duration = Duration::from_millis(250);
const AFTER_FAILURE: Duration = Duration::from_millis(250);

/// A promotion takes a second or two. One that takes this long is stuck, and Sentinel gives it up only after its
/// `failover-timeout`, which is three minutes by default.
const STUCK_AFTER: Duration = Duration::from_secs(4);

const REPLACING: &str = "Sentinel is replacing the primary, and tries until its failover-timeout";

/// Whether to go on with a primary whose replacement is stuck. If that completes after all, what was written is lost.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Risk {
    None,
    AfterAWhile,
}

/// Whether the error is only that a failover is under way.
pub(super) fn is_replacement(error: &RedisError) -> bool {
    error.to_string().contains(REPLACING)
}

pub(super) struct Sentinels {
    /// The name under which they know the primary.
    pub name: String,
    timeout: Duration,
    /// Those in the URL, and the others that they know: only the one that leads a failover sees it coming.
    peers: watch::Sender<BTreeMap<Node, Peer>>,
    last_needed: Mutex<Instant>,
    /// The last primary that they named.
    last_primary: Mutex<Option<Node>>,
    /// When the present failover was first seen, and last.
    replacing: Mutex<Option<(Instant, Instant)>>,
}

struct Peer {
    endpoint: Endpoint,
    is_in_url: bool,
    connection: Option<MultiplexedConnection>,
    asking: Option<JoinHandle<()>>,
    heard: Heard,
}

enum Heard {
    Nothing,
    Late,
    Failed(RedisError),
    Said(Opinion, Instant),
}

struct Opinion {
    primary: Node,
    /// Rises with each failover.
    epoch: u64,
    is_replacing_it: bool,
}

impl Peer {
    fn new(endpoint: Endpoint, is_in_url: bool) -> Self {
        Self { endpoint, is_in_url, connection: None, asking: None, heard: Heard::Nothing }
    }

    fn is_awaited(&self, now: Instant) -> bool {
        match self.heard {
            Heard::Nothing => true,
            Heard::Said(_, at) => at + FRESH_FOR < now,
            Heard::Late | Heard::Failed(_) => false,
        }
    }
}

impl Sentinels {
    pub fn new(name: &str, endpoints: Vec<Endpoint>, timeout: Duration) -> Arc<Self> {
        let peers = endpoints.into_iter().filter_map(|endpoint| Some((endpoint.node()?, Peer::new(endpoint, true))));
        Arc::new(Self {
            name: name.to_owned(),
            timeout,
            peers: watch::Sender::new(peers.collect()),
            last_needed: Instant::now().into(),
            last_primary: Mutex::default(),
            replacing: Mutex::default(),
        })
    }

    /// The primary, or while no Sentinel answers, the last one. It is an error if they are replacing it.
    pub async fn find_primary(self: &Arc<Self>, risk: Risk) -> RedisResult<Node> {
        loop {
            if let Some(primary) = self.primary(risk).await {
                return primary;
            } else if let Some(primary) = self.last_primary.lock().unwrap().clone() {
                return Ok(primary);
            }
            let failure = |peer: &Peer| if let Heard::Failed(error) = &peer.heard { Some(error.clone()) } else { None };
            let failures: Option<Vec<_>> =
                self.peers.borrow().values().filter(|peer| peer.is_in_url).map(failure).collect();
            if let Some(error) = failures.into_iter().flatten().next() {
                return Err(error);
            }
            tokio::time::sleep(ASK_EVERY).await;
        }
    }

    /// Whether an answer that this server has just given will stand. Without any Sentinel, nothing can replace it.
    pub async fn vouch_for(self: &Arc<Self>, server: &Endpoint, risk: Risk) -> RedisResult<()> {
        match self.primary(risk).await.transpose()? {
            Some(primary) if server.node().as_ref() != Some(&primary) => {
                Err(std::io::Error::other("Sentinel has made another server the primary").into())
            }
            _ => Ok(()),
        }
    }

    /// Starts asking each Sentinel that is not being asked.
    pub fn keep_asking(self: &Arc<Self>) {
        *self.last_needed.lock().unwrap() = Instant::now();
        self.peers.send_if_modified(|peers| {
            for (node, peer) in
                peers.iter_mut().filter(|(_, peer)| peer.asking.as_ref().is_none_or(|it| it.is_finished()))
            {
                peer.asking = Some(tokio::spawn(self.clone().ask_while_needed(node.clone(), peer.endpoint.clone())));
            }
            false
        });
    }

    /// `None` if no Sentinel has answered.
    async fn primary(self: &Arc<Self>, risk: Risk) -> Option<RedisResult<Node>> {
        self.keep_asking();
        let (now, mut changes) = (Instant::now(), self.peers.subscribe());
        let all_heard = changes.wait_for(|peers| !peers.values().any(|peer| peer.is_awaited(now)));
        if tokio::time::timeout(LATE_AFTER, all_heard).await.is_err() {
            self.peers.send_modify(|peers| {
                peers.values_mut().filter(|peer| peer.is_awaited(now)).for_each(|peer| peer.heard = Heard::Late);
            });
        }
        let peers = self.peers.borrow();
        let opinions = peers.values().filter_map(|peer| match &peer.heard {
            Heard::Said(opinion, _) => Some(opinion),
            _ => None,
        });
        let newest = opinions.max_by_key(|opinion| (opinion.epoch, opinion.is_replacing_it))?;
        *self.last_primary.lock().unwrap() = Some(newest.primary.clone()).filter(|_| !newest.is_replacing_it);
        let mut replacing = self.replacing.lock().unwrap();
        // After a gap, it may be another failover.
        let began = replacing.filter(|(_, last)| now < *last + STUCK_AFTER).map_or(now, |(began, _)| began);
        *replacing = newest.is_replacing_it.then_some((began, now));
        Some(match newest.is_replacing_it && (risk == Risk::None || now < began + STUCK_AFTER) {
            true => Err(std::io::Error::other(REPLACING).into()),
            false => Ok(newest.primary.clone()),
        })
    }

    async fn ask_while_needed(self: Arc<Self>, node: Node, endpoint: Endpoint) {
        while self.last_needed.lock().unwrap().elapsed() < LINGER {
            let Some(mut connection) = self.peers.borrow().get(&node).map(|peer| peer.connection.clone()) else {
                return;
            };
            let (asked, was_connected) = (Instant::now(), connection.is_some());
            let answer = self.ask(&endpoint, &mut connection).await;
            let (heard, pause) = match answer {
                // If this process was suspended, the answer may be much older than its arrival.
                Ok(opinion) => (Some(Heard::Said(opinion, Instant::now().min(asked + FRESH_FOR))), ASK_EVERY),
                // The Sentinel may only have closed an idle connection.
                Err(_) if was_connected => (None, Duration::ZERO),
                Err(error) => (Some(Heard::Failed(error)), AFTER_FAILURE),
            };
            self.peers.send_modify(|peers| {
                if let Some(peer) = peers.get_mut(&node) {
                    peer.connection = connection;
                    heard.into_iter().for_each(|heard| peer.heard = heard);
                }
            });
            tokio::time::sleep_until((asked + pause).into()).await;
        }
    }

    /// Leaves a connection in `kept` only if it has worked.
    async fn ask(
        self: &Arc<Self>,
        endpoint: &Endpoint,
        kept: &mut Option<MultiplexedConnection>,
    ) -> RedisResult<Opinion> {
        let mut connection = match kept.take() {
            Some(connection) => connection,
            None => self.connect(endpoint).await?,
        };
        let mut ask = redis::pipe();
        ask.ignore_errors().cmd("SENTINEL").arg("MASTER").arg(&self.name);
        ask.cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(&self.name);
        let (details, primary): (RedisResult<HashMap<String, String>>, RedisResult<Option<Node>>) =
            ask.query_async(&mut connection).await?;
        let unknown = (redis::ErrorKind::MasterNameNotFoundBySentinel, "Sentinel knows no primary of that name");
        let primary = primary?.ok_or(unknown)?;
        *kept = Some(connection);

        // A user that may only ask for the address still hears of a failover once it has happened.
        let details = details.unwrap_or_default();
        let detail = |name: &str| details.get(name).map_or("", String::as_str);
        let is_replacing_it = match detail("failover-state") {
            // With the primary held to be down, this is an election, which may come to nothing.
            "wait_start" => !detail("flags").contains("o_down"),
            state => ["select_slave", "send_slaveof_noone", "wait_promotion"].contains(&state),
        };
        Ok(Opinion { primary, epoch: detail("config-epoch").parse().unwrap_or(0), is_replacing_it })
    }

    /// Also learns of the other Sentinels, and forgets those that have gone.
    async fn connect(self: &Arc<Self>, endpoint: &Endpoint) -> RedisResult<MultiplexedConnection> {
        let mut connection = endpoint.open(&with_timeout(self.timeout)).await?;
        let others: RedisResult<Vec<HashMap<String, String>>> =
            redis::cmd("SENTINEL").arg("SENTINELS").arg(&self.name).query_async(&mut connection).await;
        let node = |other: &HashMap<String, String>| Some((other.get("ip")?.clone(), other.get("port")?.parse().ok()?));
        let others: Vec<Node> = others.iter().flatten().filter_map(node).collect();
        self.peers.send_modify(|peers| {
            peers.retain(|node, peer| {
                peer.is_in_url || others.contains(node) || !matches!(peer.heard, Heard::Failed(_))
            });
            for node in others {
                peers.entry(node).or_insert_with_key(|node| Peer::new(endpoint.at(node), false));
            }
        });
        self.keep_asking();
        Ok(connection)
    }
}
