//! Downloads that fail, break off, or meet another process.

use std::fs::{self, File};
use std::process::Stdio;
use std::time::Duration;

use super::hub::{Fault, PAGE, tiny};
use super::user::{User, fails, files_under, succeeds};
use super::{ALWAYS, AT_ONCE, SHARD, TEMPLATE};
use crate::client::until;

#[test]
fn an_error_page_never_enters_the_cache() {
    for (status, attempts) in [(403, 1), (404, 1), (429, 6), (500, 6)] {
        for file in [TEMPLATE, SHARD] {
            let user = User::new();
            user.hub.fail("GET", file, Fault::Status(status, AT_ONCE), ALWAYS);
            fails(user.eval(""), &[file, &format!("answered {status}")]);
            assert_eq!(user.hub.starts(file).len(), attempts, "{status}");
            assert!(!user.blob(file).exists() && !user.in_snapshot(file).is_symlink());
            assert!(files_under(&user.cache()).iter().all(|path| fs::read(path).unwrap() != PAGE));

            user.hub.reset();
            succeeds(user.eval(""));
            user.assert_whole();
        }
    }
}

#[test]
fn a_reply_of_the_wrong_size_or_hash_is_discarded() {
    for file in [TEMPLATE, SHARD] {
        let mut flipped = tiny()[file].clone();
        *flipped.last_mut().unwrap() ^= 1;
        for (body, cause) in [(PAGE.to_vec(), "it has 33 bytes"), (flipped, "its hash is not")] {
            let user = User::new();
            user.hub.fail("GET", file, Fault::Body(body.clone()), ALWAYS);
            fails(user.eval(""), &[file, cause]);
            assert!(!user.blob(file).exists());
            assert!(!user.blob(file).with_added_extension("incomplete").exists());

            user.hub.reset();
            user.hub.fail("GET", file, Fault::Body(body), 1);
            succeeds(user.eval(""));
            user.assert_whole();
        }
    }
}

#[test]
fn a_mirror_whose_etags_are_no_hashes_is_held_to_the_size() {
    let user = User::new();
    user.hub.state().is_mirror = true;
    user.hub.state().etags.insert(TEMPLATE.into(), "10b-5f3a".into());
    user.hub.fail("GET", TEMPLATE, Fault::Body(PAGE.into()), ALWAYS);
    fails(user.eval(""), &[TEMPLATE, "it has 33 bytes"]);
    user.hub.reset();
    succeeds(user.eval(""));
    user.assert_whole();
}

#[test]
fn a_busy_hub_is_asked_again() {
    let user = User::new();
    user.hub.fail("HEAD", "config.json", Fault::Status(503, ""), 1);
    user.hub.fail("HEAD", TEMPLATE, Fault::Status(429, "ratelimit: \"r\";r=0;t=1\r\n"), 1);
    user.hub.fail("GET", SHARD, Fault::Status(502, AT_ONCE), 5);
    let [_, log] = succeeds(user.eval(""));
    assert!(log.contains("asked to wait 1 s; trying again in 1.0 s"), "{log}");
    user.assert_whole();

    let user = User::new();
    user.hub.fail("HEAD", "*", Fault::Status(429, "retry-after: 86400\r\n"), ALWAYS);
    fails(user.eval(""), &["429", "86400 s"]);
}

#[test]
fn a_cut_download_goes_on_where_it_stopped() {
    for (fault, times, ignores_ranges, starts) in [
        // More cuts than there are retries, since each attempt gets further.
        (Fault::Cut(7000), ALWAYS, false, (0..8).map(|n| n * 7000).collect()),
        (Fault::Stall(9000), 1, false, vec![0, 9000]),
        (Fault::Cut(9000), 1, true, vec![0, 9000]),
    ] {
        let user = User::new();
        user.hub.state().ignores_ranges = ignores_ranges;
        let mut command = user.eval("");
        command.envs(matches!(fault, Fault::Stall(_)).then_some(("HF_HUB_DOWNLOAD_TIMEOUT", "3")));
        user.hub.fail("GET", SHARD, fault, times);
        succeeds(command);
        assert_eq!(user.hub.starts(SHARD), starts);
        user.assert_whole();
    }
}

#[test]
fn what_an_earlier_run_left_is_used_only_if_it_is_the_start_of_the_file() {
    let shard = &tiny()[SHARD];
    let too_long = [shard, PAGE].concat();
    for (left, starts) in [(&shard[..], &[][..]), (PAGE, &[PAGE.len(), 0]), (&too_long, &[0])] {
        let user = User::new();
        fs::create_dir_all(user.path("blobs")).unwrap();
        fs::write(user.blob(SHARD).with_added_extension("incomplete"), left).unwrap();
        succeeds(user.eval(""));
        assert_eq!(user.hub.starts(SHARD), starts);
        user.assert_whole();
    }
}

#[tokio::test]
async fn a_second_process_waits_for_the_first_and_takes_over_if_that_dies() {
    let user = User::new();
    user.hub.fail("GET", SHARD, Fault::Stall(9000), 1);
    let spawn = |log: &str| {
        let log = File::create(user.home.path().join(log)).unwrap();
        let mut command = user.eval("");
        command.env("HF_HUB_DOWNLOAD_TIMEOUT", "300").stdout(Stdio::null()).stderr(log);
        command.spawn().unwrap()
    };
    let mut first = spawn("first");
    let partial = user.blob(SHARD).with_added_extension("incomplete");
    until("the first stalls", async || partial.metadata().is_ok_and(|m| m.len() == 9000)).await;
    let mut second = spawn("second");
    let log = || fs::read_to_string(user.home.path().join("second")).unwrap();
    let waiting = format!("waiting for another process, which is downloading {SHARD}");
    until("the second waits", async || log().contains(&waiting) || log().contains("error")).await;
    // Longer than any timeout of the hub's clients.
    tokio::time::sleep(Duration::from_secs(11)).await;
    let ended = second.try_wait().unwrap();
    first.kill().unwrap();
    first.wait().unwrap();
    assert!(second.wait().unwrap().success() && ended.is_none(), "{}", log());
    assert_eq!(user.hub.starts(SHARD), [0, 9000]);
    user.assert_whole();
}

#[test]
fn processes_that_start_together_download_each_file_once() {
    let user = User::new();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| succeeds(user.eval("")));
        }
    });
    assert_eq!(user.hub.downloads().len(), tiny().len());
    user.assert_whole();
}
