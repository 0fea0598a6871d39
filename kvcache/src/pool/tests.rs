//! The eviction order and the books of one pool.

use super::*;

fn hashes(ids: &[u8]) -> Vec<BlockHash> {
    ids.iter().map(|&id| BlockHash::from_bytes([id; 32])).collect()
}

/// Uses a sequence as a request would: reuses what is there, computes the rest, and lets go.
fn visit(pool: &mut BlockPool, ids: &[u8]) {
    let hashes = hashes(ids);
    let mut blocks = pool.matching(&hashes);
    pool.hold(&blocks, Holder::User);
    blocks.iter().for_each(|&id| _ = pool.note_reuse(id));
    for &hash in &hashes[blocks.len()..] {
        blocks.push(pool.allocate(Holder::User).unwrap());
        pool.publish(blocks[blocks.len() - 1], hash);
    }
    pool.release(&blocks, Holder::User);
    assert_eq!(pool.audit(&[]), Ok(()));
}

fn present(pool: &BlockPool, ids: &[u8]) -> usize {
    pool.matching(&hashes(ids)).len()
}

#[test]
fn the_oldest_tail_is_evicted_first() {
    let mut pool = BlockPool::new(4, Eviction::Lru);
    [&[1, 2][..], &[3, 4], &[5]].into_iter().for_each(|ids| visit(&mut pool, ids));
    assert_eq!((present(&pool, &[1, 2]), present(&pool, &[3, 4])), (1, 2));
}

#[test]
fn a_hit_protects_a_block_from_eviction() {
    let mut pool = BlockPool::new(2, Eviction::Lru);
    [1, 2, 1, 3].into_iter().for_each(|id| visit(&mut pool, &[id]));
    assert_eq!((present(&pool, &[1]), present(&pool, &[2])), (1, 0));
}

#[test]
fn a_scan_flushes_lru_but_not_the_frequency_policy() {
    for (eviction, left) in [(Eviction::Lru, 0), (Eviction::Frequency, 4)] {
        let mut pool = BlockPool::new(10, eviction);
        (0..2).for_each(|_| visit(&mut pool, &[1, 2, 3, 4]));
        (10..100).step_by(3).for_each(|id| visit(&mut pool, &[id, id + 1, id + 2]));
        assert_eq!(present(&pool, &[1, 2, 3, 4]), left, "{eviction:?}");
    }
}

#[test]
fn blocks_that_were_popular_once_make_way_for_new_ones() {
    let mut pool = BlockPool::new(8, Eviction::Frequency);
    (0..16).for_each(|id| visit(&mut pool, &[id / 2]));
    [20, 21].into_iter().for_each(|id| visit(&mut pool, &[id]));
    assert_eq!((present(&pool, &[20]), present(&pool, &[21])), (1, 1));
}

#[test]
fn a_block_computed_twice_is_kept_once() {
    let mut pool = BlockPool::new(4, Eviction::Lru);
    visit(&mut pool, &[1]);
    let twin = pool.allocate(Holder::User).unwrap();
    pool.publish(twin, hashes(&[1])[0]);
    pool.release(&[twin], Holder::User);
    assert_eq!(pool.occupancy(), Occupancy { free: 3, held: 0, cached: 1 });
}

#[test]
fn an_arriving_block_cannot_be_matched() {
    let (mut pool, hash) = (BlockPool::new(1, Eviction::Lru), hashes(&[1])[0]);
    let id = pool.allocate(Holder::Copy).unwrap();
    pool.announce(id, hash);
    assert!(pool.is_arriving(&hash) && pool.find(&hash).is_none());
    pool.publish(id, hash);
    assert_eq!(pool.find(&hash), Some(id));
}

#[test]
fn withdrawn_blocks_lose_their_contents_and_come_back_empty() {
    let mut pool = BlockPool::new(4, Eviction::Lru);
    visit(&mut pool, &[1]);
    let held = pool.allocate(Holder::Copy).unwrap();
    pool.withdraw(0..3);
    pool.publish(held, hashes(&[2])[0]);
    pool.release(&[held], Holder::Copy);
    assert_eq!(pool.occupancy(), Occupancy { free: 1, held: 0, cached: 0 });
    pool.restore(0..3);
    visit(&mut pool, &[5, 6, 7, 8]);
}

#[test]
fn the_audit_notices_a_leak() {
    let mut pool = BlockPool::new(2, Eviction::Lru);
    let block = pool.allocate(Holder::User).unwrap();
    assert_eq!(pool.audit(&[(block, Holder::User)]), Ok(()));
    assert!(pool.audit(&[]).is_err());
}
