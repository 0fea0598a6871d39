//! A recording keeps lengths, times and sharing, and survives a crash.

use std::path::Path;
use std::time::{Duration, Instant};

use terrace_traces::record::Recorder;

use crate::{assert_says, blocks, read, rows};

fn record(path: &Path) -> Vec<u8> {
    let recorder = Recorder::create(path, 2.try_into().unwrap()).unwrap();
    let start = Instant::now();
    let at = |ms| start + Duration::from_millis(ms);
    let arrivals = [
        recorder.arrive(at(0), &[1, 2, 3, 4, 5], None),
        recorder.arrive(at(10), &[1, 2, 3, 9], None),
        recorder.arrive(at(20), &[1, 2, 3, 4], Some("tenant")),
        recorder.arrive(at(30), &[3, 4], None),
    ];
    for (index, arrival) in arrivals.iter().enumerate().rev() {
        recorder.finish(arrival, 1 + index as u32, false).unwrap();
    }
    std::fs::read(path).unwrap()
}

#[test]
fn a_recording_has_the_lengths_times_and_sharing_under_its_own_salt() {
    let folder = tempfile::tempdir().unwrap();
    let (one, other) = (folder.path().join("one"), folder.path().join("other"));
    let file = record(&one);
    let (trace, origin) = read(&file);
    assert_eq!(origin.notes, [""; 0]);
    assert_eq!(rows(&trace), [(0, 5, 1), (10_000, 4, 2), (20_000, 4, 3), (30_000, 2, 4)]);
    assert_eq!(blocks(&trace), [vec![0, 1, 2], vec![0, 3], vec![4, 5], vec![6]]);

    let last_ids =
        |file: &[u8]| String::from_utf8_lossy(file).rsplit('[').next().unwrap().to_owned();
    assert_ne!(last_ids(&file), last_ids(&record(&other)));
}

#[test]
fn a_file_with_content_or_with_a_recorder_is_refused_and_an_empty_one_is_taken() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace");
    let create = || Recorder::create(&path, 2.try_into().unwrap());
    let unused = create().unwrap();
    assert_says(&create().err().unwrap().to_string(), &["another server"]);
    drop(unused);
    let file = record(&path);
    assert_says(&create().err().unwrap().to_string(), &["not empty"]);
    assert_eq!(std::fs::read(&path).unwrap(), file);
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_reported_once() {
    let recorder = Recorder::create(Path::new("/dev/full"), 2.try_into().unwrap()).unwrap();
    let arrival = recorder.arrive(Instant::now(), &[1], None);
    assert_eq!(
        recorder.finish(&arrival, 1, false).unwrap_err().kind(),
        std::io::ErrorKind::StorageFull
    );
    assert!(recorder.finish(&arrival, 1, false).is_ok());
}

#[test]
fn a_recording_cut_anywhere_is_read_up_to_its_last_whole_line() {
    let folder = tempfile::tempdir().unwrap();
    let file = record(&folder.path().join("trace"));
    let ends: Vec<usize> =
        (0..file.len()).filter(|&at| file[at] == b'}').map(|at| at + 1).collect();
    for cut in ends[1]..file.len() {
        let (trace, origin) = read(&file[..cut]);
        assert_eq!(trace.requests().len(), ends[1..].iter().filter(|&&end| end <= cut).count());
        if !file[..cut].trim_ascii_end().ends_with(b"}") {
            assert_says(&origin.notes[0], &["cut short"]);
        }
    }
}
