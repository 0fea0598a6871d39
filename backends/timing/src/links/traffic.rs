//! Transfers in flight, and how they share links.
//!
//! Transfers between the same two places queue as on one stream. Streams that meet on a link share
//! it max-min fairly: none can go faster without slowing one that is slower already. A change
//! reaches only the streams that are connected to it through links, so a large cluster costs no
//! more for each transfer than a small one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{LinkId, Place, Route, Topology};

/// What the links of one kind carried.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LinkUse {
    /// How many of them were used.
    pub links: usize,
    /// The rate of each.
    pub gb_per_s: f64,
    /// The bytes over all of them.
    pub bytes: f64,
    /// The bytes of the busiest, as a share of what it could have carried in the whole time.
    pub busiest_share: f64,
    /// The highest share of its rate that any of them ran at, at any moment.
    pub peak_share: f64,
}

#[derive(Debug)]
struct Transfer<T> {
    token: T,
    bytes: f64,
    /// The rate at which its copies can be issued.
    cap: f64,
}

#[derive(Debug)]
struct Stream<T> {
    route: Route,
    /// The first is under way.
    queue: VecDeque<Transfer<T>>,
    /// What was left of that one at `since`.
    left: f64,
    since: Duration,
    /// When that one began.
    began: Duration,
    rate: f64,
    ends: Duration,
    /// Whether the sharing in progress has reached it and not yet fixed its rate.
    open: bool,
}

#[derive(Clone, Debug, Default)]
struct LinkState {
    streams: Vec<usize>,
    bytes: f64,
    peak: f64,
    /// While sharing: the rate that is not given away, and the shares that still want some.
    spare: f64,
    wanted: f64,
    reached: bool,
}

/// Carries transfers in virtual time, and hands back each one's token when it has arrived.
#[derive(Debug)]
pub struct Traffic<T> {
    topology: Topology,
    stream_ids: FxHashMap<(Place, Place, bool), usize>,
    streams: Vec<Stream<T>>,
    links: Vec<LinkState>,
    /// When each stream's present transfer has sent its last byte.
    sending: BTreeSet<(Duration, usize)>,
    /// The transfers whose last byte is on its way, by arrival and then in order of sending.
    landing: BTreeMap<(Duration, u64), (T, Duration)>,
    sent: u64,
    /// Kept between sharings to spare their allocation.
    scratch: (Vec<usize>, Vec<LinkId>),
}

impl<T> Traffic<T> {
    /// Idle links.
    pub fn new(topology: Topology) -> Self {
        Self {
            topology,
            stream_ids: FxHashMap::default(),
            streams: Vec::new(),
            links: Vec::new(),
            sending: BTreeSet::new(),
            landing: BTreeMap::new(),
            sent: 0,
            scratch: Default::default(),
        }
    }

    /// Starts moving `bytes` in `copies` contiguous pieces, and returns the seconds that this would
    /// take on idle links. All that is due before `now` must have been [`poll`](Self::poll)ed.
    pub fn start(
        &mut self,
        now: Duration,
        (from, to, pulled): (Place, Place, bool),
        (bytes, copies): (f64, usize),
        token: T,
    ) -> f64 {
        let id = *self.stream_ids.entry((from, to, pulled)).or_insert_with(|| {
            let route = self.topology.route(from, to, pulled);
            self.links.resize_with(self.topology.links().len(), LinkState::default);
            let (queue, [since, began, ends]) = (VecDeque::new(), [now; 3]);
            self.streams.push(Stream {
                route,
                queue,
                left: 0.0,
                since,
                began,
                rate: 0.0,
                ends,
                open: false,
            });
            self.streams.len() - 1
        });
        let stream = &mut self.streams[id];
        let bytes = bytes.max(1.0);
        let alone = self.topology.seconds_alone(&stream.route, bytes, copies);
        let cap = bytes / (stream.route.per_copy * copies.max(1) as f64);
        stream.queue.push_back(Transfer { token, bytes, cap });
        if stream.queue.len() == 1 {
            (stream.left, stream.since, stream.began, stream.rate) = (bytes, now, now, 0.0);
            stream.route.links.iter().for_each(|(link, _)| self.links[link.0].streams.push(id));
            self.share(id, now);
        }
        alone
    }

    /// When [`poll`](Self::poll) next has something to do.
    pub fn next_due(&self) -> Option<Duration> {
        let sent = self.sending.first().map(|&(at, _)| at);
        let landed = self.landing.first_key_value().map(|(&(at, _), _)| at);
        sent.into_iter().chain(landed).min()
    }

    /// The token of a transfer that has arrived by `now`, and its time since it left the queue.
    pub fn poll(&mut self, now: Duration) -> Option<(T, Duration)> {
        while let Some(&(at, id)) = self.sending.first().filter(|&&(at, _)| at <= now) {
            self.sending.pop_first();
            self.sent_last_byte(id, at);
        }
        self.landing.first_entry().filter(|entry| entry.key().0 <= now).map(|entry| entry.remove())
    }

    /// Counts the links' use from zero again.
    pub fn restart_usage(&mut self) {
        for (link, state) in self.topology.links().iter().zip(&mut self.links) {
            let rate = if state.streams.is_empty() { 0.0 } else { link.rate - state.spare };
            (state.bytes, state.peak) = (0.0, rate);
        }
    }

    /// What each kind of link carried in `duration`.
    pub fn usage(&self, duration: Duration) -> BTreeMap<String, LinkUse> {
        let mut kinds = BTreeMap::<String, LinkUse>::new();
        for (link, state) in self.topology.links().iter().zip(&self.links) {
            if state.bytes > 0.0 {
                let kind = kinds.entry(link.kind.clone()).or_default();
                let share = state.bytes / (link.rate * duration.as_secs_f64());
                kind.links += 1;
                kind.gb_per_s = link.rate / 1e9;
                kind.bytes += state.bytes;
                kind.busiest_share = kind.busiest_share.max(share);
                kind.peak_share = kind.peak_share.max(state.peak / link.rate);
            }
        }
        kinds
    }

    fn sent_last_byte(&mut self, id: usize, now: Duration) {
        let stream = &mut self.streams[id];
        let done = stream.queue.pop_front().expect("a sending stream has a transfer");
        for &(link, share) in &stream.route.links {
            self.links[link.0].bytes += done.bytes * share;
            if stream.queue.is_empty() {
                self.links[link.0].streams.retain(|&other| other != id);
            }
        }
        (stream.left, stream.since) = (stream.queue.front().map_or(0.0, |next| next.bytes), now);
        self.sent += 1;
        let lands = now + Duration::from_secs_f64(stream.route.latency);
        let took = lands - std::mem::replace(&mut stream.began, now);
        self.landing.insert((lands, self.sent), (done.token, took));
        self.share(id, now);
    }

    /// Gives new rates to the streams that are connected to `changed`, by raising all rates
    /// together and fixing those that fill a link or reach their cap.
    fn share(&mut self, changed: usize, now: Duration) {
        let (mut open, mut links) = std::mem::take(&mut self.scratch);
        self.reach(changed, &mut open, &mut links);
        while !open.is_empty() {
            let level_of = |link: &LinkState| link.spare / link.wanted;
            let limit = |links: &[LinkState], stream: &Stream<T>| {
                let levels = stream.route.links.iter().map(|(link, _)| level_of(&links[link.0]));
                levels.fold(stream.queue[0].cap, f64::min)
            };
            let limits = open.iter().map(|&id| limit(&self.links, &self.streams[id]));
            let level = limits.fold(f64::INFINITY, f64::min);
            // Fixing a stream at the level leaves the level of a full link where it is.
            open.retain(|&id| {
                let own = limit(&self.links, &self.streams[id]);
                let stays_open = own > level * (1.0 + 1e-9);
                if !stays_open {
                    self.fix(id, own, now);
                }
                stays_open
            });
        }
        for id in links.drain(..) {
            let link = &mut self.links[id.0];
            link.reached = false;
            link.peak = link.peak.max(self.topology.links()[id.0].rate - link.spare);
        }
        self.scratch = (open, links);
    }

    /// Collects the busy streams and the links that are connected to `changed`.
    fn reach(&mut self, changed: usize, open: &mut Vec<usize>, links: &mut Vec<LinkId>) {
        let (mut current, mut next) = (Some(changed), 0);
        while let Some(id) = current {
            for index in 0..self.streams[id].route.links.len() {
                let (link_id, _) = self.streams[id].route.links[index];
                let link = &mut self.links[link_id.0];
                if !std::mem::replace(&mut link.reached, true) {
                    (link.spare, link.wanted) = (self.topology.links()[link_id.0].rate, 0.0);
                    links.push(link_id);
                    let streams = &mut self.streams;
                    let is_new = |&id: &usize| !std::mem::replace(&mut streams[id].open, true);
                    open.extend(link.streams.iter().copied().filter(is_new));
                }
            }
            current = open.get(next).copied();
            next += 1;
        }
        for &id in open.iter() {
            for &(link, share) in &self.streams[id].route.links {
                self.links[link.0].wanted += share;
            }
        }
    }

    fn fix(&mut self, id: usize, rate: f64, now: Duration) {
        let stream = &mut self.streams[id];
        self.sending.remove(&(stream.ends, id));
        stream.left = (stream.left - stream.rate * (now - stream.since).as_secs_f64()).max(0.0);
        (stream.since, stream.rate, stream.open) = (now, rate, false);
        stream.ends = now + Duration::from_nanos((stream.left / rate * 1e9).ceil() as u64);
        self.sending.insert((stream.ends, id));
        for &(link, share) in &stream.route.links {
            self.links[link.0].spare -= rate * share;
            self.links[link.0].wanted -= share;
        }
    }
}
