//! Gives each client the events that it may see, a page at a time.

use anyhow::{Result, bail};
use sxn_api::event::Event;
use sxn_api::filter::Matcher;
use sxn_api::methods::{Events, GetEvents, Right};
use sxn_api::varlink::{ErrorKind, Reply};
use tokio::task::yield_now;

use super::Connection;
use super::parameters::{invalid, quoted};
use crate::daemon::Daemon;
use crate::peer::Peer;

/// The user to whose own processes the peer is confined.
fn owner(peer: Peer) -> Option<u32> {
    (peer.right == Right::Own).then_some(peer.uid)
}

fn shown_to(peer: Peer, mut event: Event, daemon: &Daemon) -> Event {
    if peer.right != Right::Change && !daemon.desired().settings.config.argv {
        event.hide_arguments();
    }
    event
}

pub fn one(id: &str, peer: Peer, daemon: &Daemon) -> Result<Event> {
    let history = daemon.history();
    if let Some(number) = history.number_in(id).filter(|number| *number > 0)
        && let Some((found, event)) =
            history.after(number - 1, owner(peer))?.events.into_iter().next()
        && found == number
    {
        return Ok(shown_to(peer, event, daemon));
    }
    bail!(ErrorKind::NotFound.because(format!("there is no event {} that you may see", quoted(id))))
}

/// The position after which `count` matching events remain before `end`.
async fn rewind(
    mut count: u64,
    end: i64,
    matcher: &Matcher,
    peer: Peer,
    daemon: &Daemon,
) -> Result<i64> {
    let mut position = end + 1;
    while count > 0 && position > 0 {
        let page = daemon.history().before(position, owner(peer))?;
        position = page.reached;
        for (number, _) in page.events.iter().filter(|(_, event)| matcher.matches(event)) {
            count -= 1;
            if count == 0 {
                return Ok(number - 1);
            }
        }
        yield_now().await;
    }
    Ok((position - 1).max(0))
}

/// Sends the events, and gives the last reply. A follower gets an empty page once it has caught up.
pub async fn stream(
    request: GetEvents,
    connection: &mut Connection,
    daemon: &Daemon,
) -> Result<Events> {
    let peer = connection.peer;
    let matcher = request.filter.compile().map_err(|error| invalid("filter", error))?;
    let mut newest = daemon.newest_event();
    let mut end = *newest.borrow();
    let mut position = match request.last {
        Some(count) => rewind(count, end, &matcher, peer, daemon).await?,
        None => 0,
    };
    let mut caught_up = false;
    loop {
        while position < end {
            let page = daemon.history().after(position, owner(peer))?;
            position = page.reached.min(end);
            let wanted = page
                .events
                .into_iter()
                .filter(|(number, event)| *number <= end && matcher.matches(event));
            let events: Vec<_> = wanted.map(|(_, event)| shown_to(peer, event, daemon)).collect();
            if !events.is_empty() {
                connection.send_patiently(&Reply::new(Events { events }, true)).await?;
            }
            yield_now().await;
        }
        if !request.follow {
            return Ok(Events::default());
        }
        if !std::mem::replace(&mut caught_up, true) {
            connection.send_patiently(&Reply::new(Events::default(), true)).await?;
        }
        tokio::select! {
            latest = newest.wait_for(|newest| *newest > position) => end = *latest?,
            () = connection.interrupted() => return Ok(Events::default()),
        }
    }
}
