//! Transfers, and the links that they share.

use std::time::Duration;

use proptest::prelude::*;
use terrace_timing::links::Memory::{Device, Disk, Host};
use terrace_timing::links::{Memory, NetworkKind, Place, Topology, Traffic, Wiring};

use crate::{assert_near, machine};

const GB: f64 = 1e9;

fn at(memory: Memory, first: usize) -> Place {
    Place { memory, first, devices: 1 }
}

fn topology(hardware: &str, chips: usize) -> Topology {
    Topology::new(&machine(hardware), Wiring::default(), chips).unwrap()
}

/// Starts all transfers at once, and returns when each ends.
fn ends(traffic: &mut Traffic<usize>, transfers: &[(Place, Place, f64)]) -> Vec<f64> {
    for (index, &(from, to, bytes)) in transfers.iter().enumerate() {
        traffic.start(Duration::ZERO, (from, to, false), (bytes, 1), index);
    }
    let mut ends = vec![f64::NAN; transfers.len()];
    while let Some(now) = traffic.next_due() {
        while let Some((index, _)) = traffic.poll(now) {
            ends[index] = now.as_secs_f64();
        }
    }
    ends
}

fn on_a_rack(transfers: &[(Place, Place, f64)]) -> Vec<f64> {
    ends(&mut Traffic::new(topology("gb300", 72)), transfers)
}

#[test]
fn a_neighbours_memory_is_nearer_than_the_host_and_the_next_rack_is_farther() {
    let rate = |from| 1.0 / on_a_rack(&[(from, at(Device, 0), GB)])[0];
    assert_near(rate(at(Device, 71)), 765.0, 0.01);
    assert_near(rate(at(Host, 0)), 210.0, 0.01);
    assert_near(rate(at(Device, 72)), 95.5, 0.01);
}

#[test]
fn two_gpus_and_both_directions_share_one_grace() {
    let load = |gpu| (at(Host, gpu), at(Device, gpu), 100.0 * GB);
    let store = |gpu| (at(Device, gpu), at(Host, gpu), 100.0 * GB);
    assert_near(on_a_rack(&[load(0), load(2)])[0], 100.0 / 210.0, 0.001);
    assert_near(on_a_rack(&[load(0), load(1)])[0], 200.0 / 388.0, 0.001);
    assert_near(on_a_rack(&[load(0), load(1), store(0), store(1)])[0], 400.0 / 388.0, 0.001);
}

#[test]
fn what_a_slow_transfer_leaves_of_a_link_goes_to_the_others() {
    let into_one = |from, bytes| (at(Device, from), at(Device, 0), bytes);
    let ends = on_a_rack(&[into_one(1, 765.0 * GB), into_one(2, 76.5 * GB)]);
    assert_near(ends[1], 0.2, 0.001);
    assert_near(ends[0], 1.1, 0.001);
    let host = |memory, gpu, bytes| (at(memory, gpu), at(Device, gpu), bytes);
    assert_near(on_a_rack(&[host(Host, 0, 198.0 * GB), host(Disk, 0, 100.0 * GB)])[0], 1.0, 0.001);
}

#[test]
fn small_copies_waste_a_link() {
    let mut rack = topology("gb300", 72);
    let route = rack.route(at(Device, 1), at(Device, 0), false);
    assert!(rack.seconds_alone(&route, GB, 10_000) > 20.0 * rack.seconds_alone(&route, GB, 10));
}

#[test]
fn on_a_torus_distance_costs_time_and_a_pull_costs_a_request() {
    let mut pod = topology("tpuv7", 9216);
    let mut route = |chip: usize, pulled| pod.route(at(Device, 2 * chip), at(Device, 0), pulled);
    let (near, far, pulled) = (route(1, false), route(5000, false), route(5000, true));
    assert!(near.links.len() == 1 && far.links.len() > 10 && far.latency > 10.0 * near.latency);
    assert!(pulled.latency > 2.0 * far.latency);
    assert!(far.links.iter().any(|(id, _)| pod.links()[id.0].kind == "ici optical"));

    let mut rack = topology("gb300", 72);
    let [pushed, pulled] =
        [false, true].map(|pulled| rack.route(at(Device, 9), at(Device, 0), pulled));
    assert_eq!(pushed.latency, pulled.latency);
}

#[test]
fn a_network_that_the_machine_lacks_is_refused() {
    let wiring = Wiring { network: Some(NetworkKind::InfiniBand), ..Wiring::default() };
    assert!(Topology::new(&machine("tpuv7"), wiring, 64).unwrap_err().0.contains("no InfiniBand"));
}

#[test]
fn no_link_carries_more_than_its_rate() {
    let clusters = [topology("gb300", 72), topology("tpuv7", 128), topology("h100", 8)];
    let place = (0..3_usize, 0..40_usize, 0..3_u32).prop_map(|(memory, slot, width)| Place {
        memory: [Device, Host, Disk][memory],
        first: 4 * slot,
        devices: 1 << width,
    });
    let transfers = prop::collection::vec((place.clone(), place, 1.0..1e10), 1..40);
    proptest!(ProptestConfig::with_cases(64), |(cluster in 0..3_usize, transfers in transfers)| {
        let mut traffic = Traffic::new(clusters[cluster].clone());
        let ends = ends(&mut traffic, &transfers);
        prop_assert!(ends.iter().all(|end| *end > 0.0));
        // The bytes of each link are added up here from the routes, apart from the traffic's books.
        let (mut topology, mut carried) = (clusters[cluster].clone(), vec![Vec::new(); 4096]);
        for (&(from, to, bytes), &end) in transfers.iter().zip(&ends) {
            for (id, share) in topology.route(from, to, false).links {
                carried[id.0].push((end, bytes * share));
            }
        }
        for (link, mut carried) in topology.links().iter().zip(carried) {
            carried.sort_by(|a, b| a.0.total_cmp(&b.0));
            let mut sum = 0.0;
            for (end, bytes) in carried {
                sum += bytes;
                prop_assert!(sum <= link.rate * end * 1.000_001, "{link:?}");
            }
        }
        let usage = traffic.usage(Duration::from_secs(1));
        prop_assert!(usage.values().all(|kind| kind.peak_share <= 1.000_001));
    });
}
