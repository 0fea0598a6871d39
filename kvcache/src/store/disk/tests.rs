use std::collections::HashSet;

use super::*;
use crate::DiskChange::{Added, Removed, Used};
use crate::Namespace;

const NOBODY: Owner = Owner { tenant: 0, salt: 0 };

fn hash(byte: u8) -> BlockHash {
    BlockHash::from_bytes([byte; 32])
}

fn namespace(model: &str) -> Namespace {
    Namespace::new(model.as_bytes(), "", "", 16)
}

fn open_worker(folder: &Path, model: &str, worker: usize, blocks: u32) -> DiskStore {
    let file = DiskFile::open(folder, &namespace(model), worker).unwrap();
    DiskStore::open(file, 100, blocks, model).unwrap()
}

fn open(folder: &Path, blocks: u32) -> DiskStore {
    open_worker(folder, "a", 0, blocks)
}

/// Writes a chain, each of whose blocks is one byte over and over.
fn write(store: &DiskStore, chain: &[u8], owner: Owner) {
    let blocks: Vec<_> = chain.iter().map(|&byte| (hash(byte), owner)).collect();
    let bytes: Vec<_> = chain.iter().flat_map(|&byte| [byte; 100]).collect();
    store.write(&blocks, 0, &bytes).unwrap();
}

/// Whether it has a block. One that it has must be right.
fn has(store: &DiskStore, byte: u8) -> bool {
    let mut block = [0; 100];
    store.read(hash(byte), &mut block).inspect(|()| assert_eq!(block, [byte; 100])).is_ok()
}

fn added(bytes: &[u8]) -> Vec<DiskChange> {
    bytes.iter().map(|&byte| Added(hash(byte), NOBODY)).collect()
}

fn filled(folder: &Path) -> DiskStore {
    let store = open(folder, 4);
    write(&store, &[1, 2, 3], NOBODY);
    store
}

#[test]
fn blocks_outlive_the_store_and_come_back_tail_first_in_a_pool_of_any_size() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(filled(folder.path()).changes().unwrap(), []);
    assert_eq!(open(folder.path(), 9).changes().unwrap(), added(&[3, 2, 1]));
    let store = open(folder.path(), 2);
    assert_eq!(store.changes().unwrap(), added(&[2, 1]));
    assert!(has(&store, 2) && !has(&store, 3));
}

#[test]
fn another_model_or_worker_has_a_file_of_its_own() {
    let folder = tempfile::tempdir().unwrap();
    let _first = filled(folder.path());
    assert_eq!(open_worker(folder.path(), "a", 1, 4).changes().unwrap(), []);
    assert_eq!(open_worker(folder.path(), "b", 0, 4).changes().unwrap(), []);
}

#[test]
fn two_servers_see_each_others_blocks_and_keep_one_limit() {
    let folder = tempfile::tempdir().unwrap();
    let (first, second) = (open(folder.path(), 4), open(folder.path(), 4));
    write(&first, &[1, 2], NOBODY);
    write(&second, &[1, 3, 4], NOBODY);
    assert_eq!(second.changes().unwrap(), added(&[2, 1]));
    assert_eq!(first.changes().unwrap(), added(&[4, 3]));

    // Both evict the same block, so the second has to find another.
    for (store, byte) in [(&first, 5), (&second, 6)] {
        store.release(&[hash(4)]);
        write(store, &[byte], NOBODY);
    }
    assert_eq!(first.changes().unwrap(), [Removed(hash(2)), Added(hash(6), NOBODY)]);
    assert_eq!(second.changes().unwrap(), [Added(hash(5), NOBODY), Removed(hash(2))]);
    assert!([1, 3, 5, 6].into_iter().all(|byte| has(&first, byte) && has(&second, byte)));
    assert_eq!(fs::metadata(first.path()).unwrap().len(), 64 + 4 * 164);
    first.touch(&[hash(1), hash(3)]).unwrap();
    assert_eq!(second.changes().unwrap(), [Used(hash(3)), Used(hash(1))]);
    // A smaller server must not cut a file that others use.
    drop(open(folder.path(), 1));
    assert!(has(&first, 5));
}

#[test]
fn servers_that_write_at_once_lose_nothing_while_there_is_room() {
    let folder = tempfile::tempdir().unwrap();
    let stores = [(); 4].map(|()| open(folder.path(), 240));
    std::thread::scope(|scope| {
        for (store, first) in stores.iter().zip([0, 60, 120, 180]) {
            let chains = (first..first + 60).step_by(3);
            scope.spawn(move || chains.for_each(|at| write(store, &[at, at + 1, at + 2], NOBODY)));
        }
    });
    for store in &stores {
        assert_eq!(store.changes().unwrap().len(), 180);
        assert!((0..240).all(|byte| has(store, byte)));
    }
}

#[test]
fn a_writer_that_dies_or_a_damaged_journal_hides_no_block_for_good() {
    let folder = tempfile::tempdir().unwrap();
    let (store, other) = (filled(folder.path()), open(folder.path(), 4));
    other.changes().unwrap();
    let mut dead = Journal::open(store.path()).unwrap();
    let mut locked = dead.lock(PATIENCE).unwrap();
    locked.news();
    locked.append([Entry::Claimed(3), Entry::Claimed(9), Entry::Used(1 << 29)]).unwrap();
    drop(locked);
    write(&store, &[4], NOBODY);
    assert!(has(&store, 4));

    for damage in [&[0xff; 300][..], &[]] {
        fs::write(Journal::path(store.path()), damage).unwrap();
        write(&store, &[5 + damage.len() as u8], NOBODY);
        other.changes().unwrap();
        let [ours, theirs] = [&store, &other]
            .map(|it| (0..=255).filter(|&byte| has(it, byte)).collect::<HashSet<_>>());
        assert_eq!((ours.len(), &ours), (4, &theirs));
    }
}

#[test]
fn a_server_that_has_missed_a_whole_ring_reads_the_labels_again() {
    let folder = tempfile::tempdir().unwrap();
    let (store, idle) = (open(folder.path(), 4), open(folder.path(), 4));
    let mut busy = Journal::open(store.path()).unwrap();
    for byte in [1, 2] {
        write(&store, &[byte], NOBODY);
        let mut locked = busy.lock(PATIENCE).unwrap();
        locked.news();
        locked.append(std::iter::repeat_n(Entry::Changed(3), (1 << 20) - 3)).unwrap();
    }
    assert_eq!(idle.changes().unwrap(), added(&[1, 2]));
}

#[test]
fn erasing_leaves_no_byte_of_the_blocks_and_tells_the_other_servers() {
    let (folder, owner) = (tempfile::tempdir().unwrap(), Owner { tenant: 7, salt: 9 });
    let (store, other) = (open(folder.path(), 4), open(folder.path(), 4));
    write(&store, &[1], NOBODY);
    write(&other, &[0xaa, 0xab], owner);
    // An evicted block is there until its slot is written again.
    other.release(&[hash(0xab)]);
    assert_eq!(store.erase(|_, it| it == owner).unwrap(), 2);
    assert_eq!(other.changes().unwrap(), [Added(hash(1), NOBODY), Removed(hash(0xaa))]);
    let file = fs::read(store.path()).unwrap();
    assert!(file[64 + 164..].iter().all(|&byte| byte == 0) && has(&store, 1));
}

#[test]
fn clearing_removes_a_pool_or_empties_one_that_is_in_use() {
    let folder = tempfile::tempdir().unwrap();
    let store = filled(folder.path());
    write(&open_worker(folder.path(), "b", 0, 4), &[1], NOBODY);
    fs::write(folder.path().join("notes.kv"), "mine").unwrap();
    let list = || {
        let found = PoolFile::list(folder.path()).unwrap().into_iter();
        found.map(|it| (it.model.unwrap(), it.blocks, it.in_use)).collect::<HashSet<_>>()
    };
    assert_eq!(list(), [("a".into(), 3, true), ("b".into(), 1, false)].into());
    PoolFile::list(folder.path())
        .unwrap()
        .iter()
        .for_each(|it| DiskStore::clear(&it.path).unwrap());
    assert_eq!(list(), [("a".into(), 0, true)].into());
    assert_eq!((store.changes().unwrap().len(), folder.path().read_dir().unwrap().count()), (3, 3));
}

#[test]
fn the_file_that_a_second_server_had_to_itself_joins_the_first_once_there_is_room() {
    let folder = tempfile::tempdir().unwrap();
    drop(filled(folder.path()));
    let second = open_worker(folder.path(), "a", 1, 4);
    write(&second, &[1, 4, 5], NOBODY);
    let (path, unshared) =
        (second.path().to_owned(), || unshared_files(folder.path(), &namespace("a"), 1));
    drop(second);
    assert!(unshared().unwrap().is_empty(), "it is the file of a second worker");
    fs::remove_file(Journal::path(&path)).unwrap();
    assert_eq!(unshared().unwrap(), std::slice::from_ref(&path));

    assert!(!open(folder.path(), 4).absorb(&path).unwrap() && path.exists());
    let store = open(folder.path(), 5);
    assert!(store.absorb(&path).unwrap() && !path.exists());
    assert!(store.changes().unwrap().len() == 5 && (1..6).all(|byte| has(&store, byte)));
}

#[test]
fn no_damaged_byte_and_no_cut_gives_a_wrong_block() {
    let folder = tempfile::tempdir().unwrap();
    let path = filled(folder.path()).path().to_owned();
    let whole = fs::read(&path).unwrap();
    for at in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 0x10;
        for (bytes, at_least) in [(&flipped[..], 2), (&whole[..at], 0)] {
            fs::write(&path, bytes).unwrap();
            let store = open(folder.path(), 4);
            assert!((1..4).filter(|&byte| has(&store, byte)).count() >= at_least, "byte {at}");
        }
    }
}

#[test]
fn a_file_that_is_cut_short_while_open_gives_an_error_and_is_written_again() {
    let folder = tempfile::tempdir().unwrap();
    let store = filled(folder.path());
    File::create(store.path()).unwrap();
    assert!(!has(&store, 3));
    write(&store, &[3], NOBODY);
    assert!(has(&store, 3));
}

#[test]
fn version_1_keeps_its_layout() {
    let folder = tempfile::tempdir().unwrap();
    let file = fs::read(filled(folder.path()).path()).unwrap();
    assert_eq!((&file[..16], file.len()), (&b"TERRACE KV\r\n\x01\0\0\0"[..], 64 + 3 * 164));
    let checksum = crc32fast::hash(&[2; 132]).to_le_bytes();
    let label = [&[2; 32][..], &[1, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0], &checksum, &[0; 16]];
    assert_eq!(file[228..392], [&label.concat()[..], &[2; 100]].concat());
}
