//! How the tree follows conversations.

use std::time::Duration;

use super::*;
use crate::BlockHash;

/// Rows whose hashes depend on all before them.
fn rows(ids: &[u32]) -> Vec<BlockHash> {
    let mut hashes = Vec::new();
    crate::Namespace::new(b"model", "", "", 1).hasher(None).extend(&mut hashes, ids);
    hashes
}

/// Runs a turn at this second, and gives its leaf and the first row of each of its segments.
fn turn(tree: &mut PrefixTree, ids: &[u32], second: u64) -> (SegmentId, Vec<usize>) {
    let now = Duration::from_secs(second);
    let turn = tree.arrive(&rows(ids), now);
    let starts = tree.segments_of(turn).map(|(_, start)| start).collect();
    (tree.finish(turn, 10, now).unwrap(), starts)
}

#[test]
fn a_turn_goes_on_with_its_conversation_though_it_drops_the_last_row() {
    let mut tree = PrefixTree::new(100);
    let (first, _) = turn(&mut tree, &[1, 2, 3], 0);
    let (second, starts) = turn(&mut tree, &[1, 2, 4, 5, 6], 7);
    assert_eq!(starts, [0]);
    assert!(tree.get(first).unwrap().is_left_behind && !tree.is_paused(first));
    assert_eq!(tree.short_pause(second), Some(Duration::from_secs(7)));
}

#[test]
fn conversations_with_one_system_prompt_part_at_its_end() {
    let mut tree = PrefixTree::new(100);
    let leaves = [3, 4, 5].map(|message| turn(&mut tree, &[1, 2, message], 0).0);
    assert_eq!(turn(&mut tree, &[1, 2, 4, 6], 1).1, [2, 0]);
    assert!(!tree.is_paused(leaves[1]) && tree.is_paused(leaves[2]));
    // The second prompt could only be taken for a new turn of the first, which is still found.
    assert_eq!(turn(&mut tree, &[1, 2, 3, 7], 2).1, [2, 0]);
}

#[test]
fn a_request_waits_for_the_segments_that_are_split_from_its_own() {
    let mut tree = PrefixTree::new(100);
    let waiting = tree.arrive(&rows(&[1, 2, 3]), Duration::ZERO);
    tree.set_waiting(waiting, true);
    turn(&mut tree, &[1, 2, 4], 0);
    let ids: Vec<_> = tree.segments_of(waiting).map(|(id, _)| id).collect();
    let queues =
        |tree: &PrefixTree| ids.iter().map(|&id| tree.get(id).unwrap().waiting.len()).collect();
    let before: Vec<_> = queues(&tree);
    tree.finish(waiting, 0, Duration::ZERO);
    assert_eq!((before, queues(&tree)), (vec![1, 1], vec![0, 0]));
}

#[test]
fn the_oldest_conversations_are_forgotten() {
    let mut tree = PrefixTree::new(100);
    let mut prompt = |id: u32| {
        let mut bytes = [0; 32];
        bytes[..4].copy_from_slice(&id.to_le_bytes());
        let now = Duration::from_secs(id.into());
        let turn = tree.arrive(&vec![BlockHash::from_bytes(bytes); 1 << 16], now);
        tree.finish(turn, 0, now).unwrap()
    };
    let leaves: Vec<_> = (1..=100).map(&mut prompt).collect();
    let known = leaves.iter().rev().take_while(|&&leaf| tree.is_paused(leaf)).count();
    assert!((64..=72).contains(&known), "{known} prompts of 2^16 rows, of 2^22");
}

#[test]
fn a_request_stops_waiting_whatever_became_of_the_segment_that_it_branched_from() {
    let mut tree = PrefixTree::new(100);
    let running = tree.arrive(&rows(&[1, 2, 3, 4]), Duration::ZERO);
    let waiting = tree.arrive(&rows(&[1, 9]), Duration::ZERO);
    tree.set_waiting(waiting, true);
    turn(&mut tree, &[1, 2, 8], 0);
    tree.finish(running, 0, Duration::ZERO);
    turn(&mut tree, &[1, 2, 3, 4, 5], 0);
    tree.finish(waiting, 0, Duration::ZERO);
    assert_eq!(tree.audit(), Ok(()));
}

#[test]
fn a_tool_call_counts_though_a_step_was_still_in_flight() {
    let mut tree = PrefixTree::new(100);
    let awaits = [&[1, 2][..], &[1, 2, 3]].map(|ids| {
        let turn = tree.arrive(&rows(ids), Duration::ZERO);
        if ids.len() == 2 {
            tree.awaits_tool(&rows(ids));
        }
        let leaf = tree.finish(turn, 0, Duration::ZERO).unwrap();
        tree.get(leaf).unwrap().awaits
    });
    assert_eq!(awaits, [returns::Awaits::Tool, returns::Awaits::Person]);
}
