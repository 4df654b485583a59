//! Queues, and the control of their jobs.

use cloakroom_policies::{Privilege, Scope};

use super::show::{Row, rows};
use super::{Control, Decided, Options, require_administrator};
use crate::caller::{Caller, Request};
use crate::catalog::{Change, DEFAULT_QUEUE, Queue, Record, State};
use crate::error::refuse;
use crate::jobs::Job;
use crate::sql::{Outcome, Rows};
use crate::{Error, Result, operations};

/// With `is_new`, it must not exist, and otherwise it must.
pub fn define(state: &State, name: &str, options: &Options, is_new: bool, if_absent: bool) -> Result<Decided> {
    let mut queue = match (state.queues.get(name), is_new) {
        (Some(_), true) if if_absent => return Ok((Vec::new(), format!("the queue {name} exists already"))),
        (Some(_), true) => refuse!("there is a queue {name} already"),
        (None, false) => refuse!("there is no queue {name:?}"),
        (None, true) if state.queues.len() >= 64 => {
            refuse!("there are at most 64 queues, since each has threads of its own")
        }
        (None, true) => Queue::new(&crate::names::new_name("a queue", name)?),
        (Some(queue), false) => queue.clone(),
    };
    for (option, value) in options {
        let up_to = |most: u32| match value.as_ref().and_then(|value| value.trim_end_matches('%').parse().ok()) {
            Some(number) if (1..=most).contains(&number) => Ok(number),
            _ => refuse!("{option} is a whole number from 1 to {most}"),
        };
        match option.as_str() {
            "weight" => queue.weight = up_to(64)?,
            "concurrency" => queue.concurrency = value.as_ref().map(|_| up_to(10_000)).transpose()?,
            "memory" => queue.memory_percent = up_to(100)?,
            _ => refuse!("a queue's options are weight, concurrency and memory"),
        }
    }
    Ok((
        vec![Change::Put(Record::Queue(queue))],
        format!("{} the queue {name}", if is_new { "created" } else { "changed" }),
    ))
}

/// The queue that the caller's jobs go to. One that they may not use is not told apart from one that does not exist.
pub fn choose_queue(caller: &Caller, asked: Option<&str>) -> Result<String> {
    let name = asked.or(caller.attribute("queue").map(String::as_str)).unwrap_or(DEFAULT_QUEUE).to_lowercase();
    match caller.state.queues.contains_key(&name) && may_submit(caller, &name) {
        true => Ok(name),
        false => Err(Error::Denied(format!(
            "there is no queue {name:?} on which {} has SUBMIT; SHOW QUEUES lists them",
            caller.name
        ))),
    }
}

pub fn show_queues(caller: &Caller, only: Option<&str>) -> Result<Rows> {
    let jobs = caller.services().jobs.list();
    let row = |queue: &Queue| -> Row<6> {
        let count = |is_waiting| {
            jobs.iter().filter(|job| job.queue == queue.name && job.is_waiting == is_waiting).count().to_string()
        };
        let [weight, memory] = [queue.weight, queue.memory_percent].map(|number| Some(number.to_string()));
        [
            Some(queue.name.clone()),
            weight,
            queue.concurrency.map(|most| most.to_string()),
            memory,
            Some(count(false)),
            Some(count(true)),
        ]
    };
    rows(
        ["queue", "weight", "concurrency", "memory", "running", "waiting"],
        known_queues(caller, only)?.into_iter().map(row),
    )
}

pub fn show_jobs(caller: &Caller, only: Option<&str>) -> Result<Rows> {
    known_queues(caller, only)?;
    let row = |job: Job| {
        let (state, seconds) =
            (if job.is_waiting { "waiting" } else { "running" }, job.submitted.elapsed().as_secs_f64());
        [
            job.id.to_string(),
            job.queue,
            job.user,
            state.into(),
            job.priority.to_string(),
            format!("{seconds:.1}"),
            job.statement,
        ]
        .map(Some)
    };
    let jobs = own_jobs(caller).filter(|job| only.is_none_or(|queue| job.queue == queue));
    rows(["job", "queue", "user", "state", "priority", "seconds", "statement"], jobs.map(row))
}

pub async fn control(control: &Control, request: &Request) -> Result<Outcome> {
    let (caller, jobs) = (request.caller().await?, &request.services.jobs);
    let find = |id: u64| {
        let missing = || {
            Error::Denied(format!("this gateway has no job {id} that {} controls; SHOW JOBS lists them", caller.name))
        };
        own_jobs(&caller).find(|job| job.id == id).ok_or_else(missing)
    };
    Ok(Outcome::from(match control {
        Control::SetQueue(None) => "jobs now go to the usual queue".into(),
        Control::SetQueue(name) => format!("jobs now go to the queue {}", choose_queue(&caller, name.as_deref())?),
        Control::Kill(id) => find(*id).map(|_| jobs.kill(*id)).map(|()| format!("killed the job {id}"))?,
        Control::Priority(id, priority) => {
            if !administers(&caller, &find(*id)?.queue) && *priority > 0 {
                return Err(Error::Denied("only a queue's administrators raise a priority above 0".into()));
            }
            jobs.set_priority(*id, *priority);
            format!("the job {id} has the priority {priority}")
        }
        Control::Rotate(element) => {
            require_administrator(&caller)?;
            let (own, element) = (request.clone(), element.clone());
            let rotate = async move {
                match element {
                    Some(name) => Ok(format!(
                        "every table now has tokens of {name}@{}",
                        operations::rotate_element(&own, &name).await?
                    )),
                    None => Ok(format!(
                        "every stored file is now under version {} of the key of files",
                        operations::rotate_files(&own).await?
                    )),
                }
            };
            // Not abandoned when it is killed, so that it is never reported as stopped after it has switched.
            request.runner.spawn(rotate).await.map_err(std::io::Error::other).map_err(Error::from).flatten()?
        }
    }))
}

fn administers(caller: &Caller, queue: &str) -> bool {
    caller.access.holds(Privilege::Administer, &Scope::Queue(queue.to_owned()), caller.access.is_administrator())
}

fn may_submit(caller: &Caller, queue: &str) -> bool {
    caller.access.holds(
        Privilege::Submit,
        &Scope::Queue(queue.to_owned()),
        queue == DEFAULT_QUEUE || caller.access.is_administrator(),
    )
}

fn own_jobs(caller: &Caller) -> impl Iterator<Item = Job> {
    caller.services().jobs.list().into_iter().filter(|job| job.user == caller.name || administers(caller, &job.queue))
}

fn known_queues<'a>(caller: &'a Caller, only: Option<&str>) -> Result<Vec<&'a Queue>> {
    let is_known = |queue: &&Queue| {
        only.is_none_or(|name| queue.name == name)
            && (may_submit(caller, &queue.name) || administers(caller, &queue.name))
    };
    match (Vec::from_iter(caller.state.queues.values().filter(is_known)), only) {
        (none, Some(name)) if none.is_empty() => {
            Err(Error::Denied(format!("there is no queue {name:?} that {} may use", caller.name)))
        }
        (queues, _) => Ok(queues),
    }
}
