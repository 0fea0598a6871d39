//! The books of one pool.

use super::*;

fn hashes(ids: &[u8]) -> Vec<BlockHash> {
    ids.iter().map(|&id| BlockHash::from_bytes([id; 32])).collect()
}

/// Leaves a sequence cached, in a pool that has room for it.
fn visit(pool: &mut BlockPool, ids: &[u8]) {
    for hash in hashes(ids) {
        let block = pool.allocate(Holder::User).unwrap();
        pool.publish(block, hash);
        pool.release(&[block], Holder::User);
    }
    assert_eq!(pool.audit(&[]), Ok(()));
}

#[test]
fn a_block_computed_twice_is_kept_once() {
    let mut pool = BlockPool::new(4);
    visit(&mut pool, &[1]);
    let twin = pool.allocate(Holder::User).unwrap();
    pool.publish(twin, hashes(&[1])[0]);
    pool.release(&[twin], Holder::User);
    assert_eq!(pool.occupancy(), Occupancy { free: 3, held: 0, cached: 1 });
}

#[test]
fn an_arriving_block_cannot_be_matched() {
    let (mut pool, hash) = (BlockPool::new(1), hashes(&[1])[0]);
    let id = pool.allocate(Holder::Copy).unwrap();
    pool.announce(id, hash);
    assert!(pool.is_arriving(&hash) && pool.find(&hash).is_none());
    pool.publish(id, hash);
    assert_eq!(pool.find(&hash), Some(id));
}

#[test]
fn withdrawn_blocks_lose_their_contents_and_come_back_empty() {
    let mut pool = BlockPool::new(4);
    visit(&mut pool, &[1]);
    let held = pool.allocate(Holder::Copy).unwrap();
    pool.withdraw((0..3).map(BlockId));
    pool.publish(held, hashes(&[2])[0]);
    pool.release(&[held], Holder::Copy);
    assert_eq!(pool.occupancy(), Occupancy { free: 1, held: 0, cached: 0 });
    pool.restore((0..3).map(BlockId));
    visit(&mut pool, &[5, 6, 7, 8]);
}

#[test]
fn the_audit_notices_a_leak() {
    let mut pool = BlockPool::new(2);
    let block = pool.allocate(Holder::User).unwrap();
    assert_eq!(pool.audit(&[(block, Holder::User)]), Ok(()));
    assert!(pool.audit(&[]).is_err());
}
