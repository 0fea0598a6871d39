//! Models that are in the cache: whole, damaged, or with no hub to ask.

use std::fs;
use std::os::unix::fs::FileExt;

use super::hub::{COMMIT, Fault, MODEL, PAGE, tiny};
use super::user::{User, fails, succeeds};
use super::{ALWAYS, AT_ONCE, SHARD, TEMPLATE};

#[test]
fn an_error_page_that_an_earlier_release_cached_is_replaced() {
    for file in tiny().into_keys() {
        let user = User::new();
        user.cache_as_others_do(&tiny());
        fs::write(user.blob(&file), PAGE).unwrap();
        fails(user.offline(""), &[&file, "damaged", "HF_HUB_OFFLINE is set"]);
        succeeds(user.eval(""));
        assert_eq!(user.hub.downloads(), [(file, 0)]);
        user.assert_whole();
    }
}

#[test]
fn a_missing_or_damaged_file_is_repaired_and_never_used() {
    let damages: [fn(&User, &str); 5] = [
        |user, file| fs::remove_file(user.blob(file)).unwrap(),
        |user, file| fs::remove_file(user.in_snapshot(file)).unwrap(),
        |user, file| fs::write(user.blob(file), &tiny()[file][..100]).unwrap(),
        |user, file| {
            let blob = fs::File::options().write(true).open(user.blob(file)).unwrap();
            blob.write_all_at(b"?!", tiny()[file].len() as u64 - 2).unwrap();
        },
        |user, file| {
            fs::remove_file(user.in_snapshot(file)).unwrap();
            fs::write(user.in_snapshot(file), PAGE).unwrap();
        },
    ];
    let user = User::with_model();
    for damage in damages {
        for file in [TEMPLATE, SHARD] {
            damage(&user, file);
            fails(user.offline(""), &[file, "missing or damaged"]);
            for (status, cause) in [(503, "answered 503"), (404, "404 Not Found")] {
                user.hub.fail("HEAD", file, Fault::Status(status, AT_ONCE), ALWAYS);
                fails(user.eval(""), &[file, "missing or damaged", cause]);
                user.hub.reset();
            }
            succeeds(user.eval(""));
            user.assert_whole();
        }
    }
}

#[test]
fn a_file_that_failed_to_come_is_not_taken_for_one_that_the_model_lacks() {
    let user = User::new();
    succeeds(user.command(&format!("bench {MODEL} --backend cpu --prompt 4 --gen 1 --repeat 1")));
    fails(user.offline("--load-format dummy"), &["tokenizer.json is not cached"]);
    user.hub.fail("GET", TEMPLATE, Fault::Status(500, AT_ONCE), ALWAYS);
    fails(user.eval(""), &[TEMPLATE, "500"]);
    fails(user.offline(""), &[TEMPLATE, "missing"]);

    // A mirror may deny a file by mistake.
    let user = User::new();
    user.hub.fail("HEAD", TEMPLATE, Fault::Status(404, ""), 1);
    succeeds(user.eval(""));
    succeeds(user.eval(""));
    user.assert_whole();
}

#[test]
fn a_large_file_is_hashed_once_and_again_when_it_changes() {
    let (user, mut files) = (User::new(), tiny());
    files.get_mut("tokenizer.json").unwrap().resize(17 << 20, b' ');
    user.hub.publish("main", COMMIT, files.clone());
    user.cache_as_others_do(&files);
    let hashes = || succeeds(user.eval(""))[1].contains("checking tokenizer.json");
    assert!(hashes() && !hashes());
    assert_eq!(user.hub.downloads(), []);

    let blob = fs::File::options().write(true).open(user.in_snapshot("tokenizer.json")).unwrap();
    blob.write_all_at(b"\n", 16 << 20).unwrap();
    assert!(hashes() && !hashes());
    assert_eq!(user.hub.downloads(), [("tokenizer.json".into(), 0)]);
}

#[test]
fn a_whole_model_starts_whatever_the_hub_does() {
    let (ours, theirs, copied) = (User::with_model(), User::new(), User::new());
    theirs.cache_as_others_do(&tiny());
    copied.cache_as_others_do(&tiny());
    for file in tiny().keys() {
        fs::rename(copied.blob(file), copied.in_snapshot(file)).unwrap();
    }
    for user in [ours, theirs, copied] {
        succeeds(user.offline(""));
        let mut transformers = user.eval("");
        transformers.env("TRANSFORMERS_OFFLINE", "yes");
        succeeds(transformers);
        assert_eq!(user.hub.state().requests.len(), 0);
        // The 200 is the page of a captive portal.
        for status in [200, 401, 404, 429, 500] {
            user.hub.reset();
            user.hub.fail("HEAD", "*", Fault::Status(status, ""), ALWAYS);
            assert!(succeeds(user.eval(""))[1].contains("using the cached copy"));
            assert_eq!(user.hub.state().requests.len(), 1, "it does not wait for a retry");
        }
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mut command = user.eval("");
        command.env("HF_ENDPOINT", format!("http://{}", silent.local_addr().unwrap()));
        command.env("HF_HUB_ETAG_TIMEOUT", "1");
        assert!(succeeds(command)[1].contains("silent for 1 s"));
    }
    fails(User::new().offline(""), &["is not cached", "HF_HUB_OFFLINE is set"]);
}
