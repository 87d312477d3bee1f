//! Finding members of the producers' set by their `taskId`. The set has no index by id, so this reads through it, once
//! for all the searches that a client makes at the same time.

use std::collections::HashMap;
use std::sync::Mutex;

use tokio::sync::oneshot;

use super::members::incoming_task;
use super::pages::PageRequest;
use super::{Queue, Result};
use crate::task::Task;

/// Looking at a member costs Redis about a microsecond.
const MEMBERS_IN_A_STEP: usize = 2048;
/// Redis tries each id on each member. For more ids than this, it gives every member and the client looks.
const MOST_FILTERED_IDS: usize = 16;

type Search = (String, oneshot::Sender<Result<Vec<Task>>>);

#[derive(Default)]
pub(super) struct Searches {
    waiting: Mutex<Vec<Search>>,
    /// Whoever holds it makes every search that is waiting.
    turn: tokio::sync::Mutex<()>,
}

impl Queue {
    /// The incoming tasks with this id, soonest first.
    pub(super) async fn find_members(&self, id: &str) -> Result<Vec<Task>> {
        while !id.is_empty() {
            let (answer, mut answered) = oneshot::channel();
            self.searches.waiting.lock().unwrap().push((id.to_owned(), answer));
            tokio::select! {
                biased;
                found = &mut answered => if let Ok(found) = found { return found },
                _turn = self.searches.turn.lock() => self.make_waiting_searches().await,
            }
            // There is no answer only if the caller that took this search has given up.
            if let Ok(found) = answered.try_recv() {
                return found;
            }
        }
        Ok(Vec::new())
    }

    async fn make_waiting_searches(&self) {
        let searches = std::mem::take(&mut *self.searches.waiting.lock().unwrap());
        let found = self.search(searches.iter().map(|(id, _)| (id.clone(), Vec::new())).collect()).await;
        for (id, answer) in searches {
            _ = answer.send(found.as_ref().map(|found| found[&id].clone()).map_err(Clone::clone));
        }
    }

    /// Fills in the tasks for each id.
    async fn search(&self, mut found: HashMap<String, Vec<Task>>) -> Result<HashMap<String, Vec<Task>>> {
        // A member may spell an id's other characters as escapes, but encoders leave letters and digits as they are.
        let plain_part = |id: &String| {
            Some(id.split(|c: char| !c.is_ascii_alphanumeric()).max_by_key(|part| part.len())?.to_owned())
        };
        let parts: Vec<String> =
            found.keys().filter(|_| found.len() <= MOST_FILTERED_IDS).filter_map(plain_part).collect();
        let mut after = None;
        while !found.is_empty() {
            let request = PageRequest { index: None, after: after.as_ref(), most: MEMBERS_IN_A_STEP };
            let mut page = self.pages(&[request], false, &parts).await?.remove(0);
            for task in page.entries.iter().map(incoming_task) {
                if let Some(tasks) = found.get_mut(&task.id) {
                    tasks.push(task);
                }
            }
            if page.has_ended {
                break;
            }
            after = page.entries.pop();
        }
        found.values_mut().for_each(|tasks| tasks.sort_by_key(|task| task.due_ms));
        Ok(found)
    }
}
