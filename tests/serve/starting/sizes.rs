//! Tiers are checked at start against the memory and the disk that there are.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::process::{Served, shape, terrace};

/// The flags that the error of a server names as fitting.
#[track_caller]
fn fitting_flags(mut serve: Command) -> String {
    let output = serve.output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{log}");
    log.split_once("what fits is ").expect(&log).1.trim().into()
}

fn mebibytes(flags: &str) -> u64 {
    flags.split_once(' ').unwrap().1.strip_suffix("MiB").expect(flags).parse().unwrap()
}

fn serve_flags(model: &Path, flags: &str) -> String {
    format!(
        "serve {} --load-format dummy --backend cpu --threads 1 --port 0 {flags}",
        model.display()
    )
}

#[test]
fn a_tier_that_no_machine_has_room_for_is_refused_with_a_size_that_fits() {
    let (model, folder) = (shape(json!({})), tempfile::tempdir().unwrap());
    let folder = format!("--kv-disk-dir {}", folder.path().display());
    for flag in ["--kv-device", "--kv-host", "--kv-disk"] {
        for size in ["900000TB", "18446744073709551615tok"] {
            let flags = format!("{flag} {size} {}", if flag == "--kv-disk" { &folder } else { "" });
            let fits = fitting_flags(terrace(&serve_flags(model.path(), &flags)));
            assert!(fits.starts_with(flag) && mebibytes(&fits) > 0, "{fits}");
        }
    }
}

#[test]
fn weights_that_no_machine_has_room_for_are_refused_before_they_are_loaded() {
    let huge =
        json!({"hidden_size": 65_536, "intermediate_size": 262_144, "num_hidden_layers": 900});
    let output = terrace(&serve_flags(shape(huge).path(), "")).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && log.contains("the model needs"), "{log}");
}

/// Small machines, made of mounts that only the server sees.
#[cfg(target_os = "linux")]
mod confined {
    use super::*;
    use crate::client::prompt;

    /// `terrace` after `script`, with mounts of its own.
    fn after(script: &str, arguments: &str) -> Command {
        let mut command = Command::new("unshare");
        let script = format!("set -e; {script}; exec \"$0\" {arguments}");
        command.args(["-rm", "bash", "-c", &script, env!("CARGO_BIN_EXE_terrace")]);
        command.env_remove("RUST_LOG");
        command
    }

    fn can_mount() -> bool {
        let tried = after("mount -t tmpfs none /sys/fs/cgroup", "--help").output();
        let works = tried.is_ok_and(|output| output.status.success());
        if !works {
            crate::skip("it needs user namespaces");
        }
        works
    }

    /// Writes a cgroup of 1 GiB, in which processes take 200 MiB and the page cache the rest.
    fn cgroup(version: u8, own_group: bool) -> String {
        let (root, limit, usage, rss) = match version {
            1 => ("/sys/fs/cgroup/memory", "limit_in_bytes", "usage_in_bytes", "total_rss"),
            _ => ("/sys/fs/cgroup", "max", "current", "anon"),
        };
        let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap();
        let own =
            groups.lines().find_map(|line| line.split_once(":memory:").or(line.split_once("0::")));
        let folder = format!("{root}{}", own.filter(|_| own_group).map_or("", |(_, path)| path));
        format!(
            "mount -t tmpfs none /sys/fs/cgroup; mkdir -p '{folder}'; (cd '{folder}'; echo {full} \
             >memory.{limit}; echo {full} >memory.{usage}; echo {rss} {taken} >memory.stat)",
            full = 1 << 30,
            taken = 200 << 20
        )
    }

    #[tokio::test]
    async fn a_cgroup_shrinks_the_default_pool_and_bounds_the_pools_of_all_workers() {
        if !can_mount() {
            return;
        }
        let model = shape(json!({}));
        for (version, own_group) in [(1, false), (1, true), (2, false), (2, true)] {
            let serve =
                |flags| after(&cgroup(version, own_group), &serve_flags(model.path(), flags));
            // A block of this model is 16 KiB.
            let pool = Served::spawn(serve("")).metric("terrace_kv_blocks device").await / 64.0;
            assert!((550.0..650.0).contains(&pool), "{pool} MiB");

            let fits = fitting_flags(serve("--workers 2 --kv-host 400MiB"));
            assert!((340..380).contains(&mebibytes(&fits)), "{fits}");
            let flags = format!("--workers 2 {fits}");
            Served::spawn(serve(&flags)).answer(&prompt(0, 100)).await;
        }
    }

    #[tokio::test]
    async fn disk_pools_share_the_free_space_and_count_what_their_files_hold() {
        if !can_mount() {
            return;
        }
        let (model, earlier) = (shape(json!({})), tempfile::tempdir().unwrap());
        let disk = tempfile::tempdir().unwrap();
        let flags = |folder: &Path, more: &str| {
            serve_flags(model.path(), &format!("--kv-disk-dir {} {more}", folder.display()))
        };
        let mount = |size| format!("mount -t tmpfs -o size={size} none {}", disk.path().display());
        let serve = |script: &str, more| after(script, &flags(disk.path(), more));
        let fits = fitting_flags(serve(&mount("100m"), "--workers 2 --kv-disk 60MiB"));
        assert_eq!(fits, "--kv-disk 48MiB");
        // The files of a tmpfs are memory too.
        let script = format!("{}; {}", mount("9g"), cgroup(2, false));
        let fits = fitting_flags(serve(&script, "--kv-device 500MiB --kv-disk 1GiB"));
        assert!((200..260).contains(&mebibytes(&fits)), "{fits}");

        let first = Served::spawn(terrace(&flags(earlier.path(), "--kv-disk 2MiB")));
        first.answer(&prompt(0, 2000)).await;
        first.until_settled().await;
        drop(first);
        let copy = format!("cp {}/* {}", earlier.path().display(), disk.path().display());
        let nearly_full = format!("{}; {copy}", mount("2200k"));
        let second = Served::spawn(serve(&nearly_full, "--kv-disk 2MiB"));
        assert_eq!(second.kv("lookup", &prompt(0, 2000)).await, [0, 0, 0, 2000]);
    }
}
