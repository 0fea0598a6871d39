//! What any command does to the files that it writes, and to those that it reads.
#![cfg(unix)]

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::{command, repository, stderr};

const MACHINE: &str = "--model Llama-3.1-8B --hardware h100";
const LOAD: &str = "--isl 8 --osl 2 --requests 2 --rate 1";

#[track_caller]
fn run(folder: &Path, arguments: &str) -> Vec<u8> {
    let output = command(folder, arguments).output().unwrap();
    assert!(output.status.success(), "{arguments}: {}", stderr(&output));
    output.stdout
}

/// A folder with an input of each kind.
fn desk() -> TempDir {
    let desk = tempfile::tempdir().unwrap();
    let at = |name: &str| desk.path().join(name);
    let snapshot = format!("hub/models--org--tiny/snapshots/{}", "1".repeat(40));
    for folder in ["weka", "model", "profiles", &snapshot] {
        fs::create_dir_all(at(folder)).unwrap();
    }
    for file in fs::read_dir(repository().join("tests/serve/fixtures/tiny")).unwrap().flatten() {
        fs::copy(file.path(), at("model").join(file.file_name())).unwrap();
    }
    fs::copy(at("model/config.json"), at(&snapshot).join("config.json")).unwrap();
    symlink(at(&snapshot).join("config.json"), at("cached")).unwrap();
    run(desk.path(), "trace synth chat --requests 5 -o t.jsonl");
    fs::write(at("prices.toml"), run(desk.path(), "prices")).unwrap();
    fs::write(at("profiles/h100.toml"), run(desk.path(), "calibrate --show h100")).unwrap();
    for (name, text) in
        [("c.toml", "seed = 1"), ("weka/a.json", "{}"), ("token", "hf_x"), ("empty", "")]
    {
        fs::write(at(name), text).unwrap();
    }
    fs::write(at("self.toml"), "rows = 'self.toml'").unwrap();
    fs::hard_link(at("t.jsonl"), at("hard")).unwrap();
    fs::hard_link(at("weka/a.json"), at("hard-weka")).unwrap();
    symlink("t.jsonl", at("soft")).unwrap();
    symlink("new", at("dangling")).unwrap();
    symlink(".", at("model/here")).unwrap();
    desk
}

fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().flatten() {
        match entry.file_type().unwrap().is_dir() {
            true => files.extend(contents(&entry.path())),
            false => drop(files.insert(entry.path(), fs::read(entry.path()).unwrap_or_default())),
        }
    }
    files
}

#[track_caller]
fn assert_refused(desk: &Path, mut command: Command, cause: &str) {
    let before = contents(desk);
    let output = command.env("HF_HOME", desk).env_remove("HF_HUB_CACHE").env("HF_HUB_OFFLINE", "1");
    let output = output.output().unwrap();
    assert!(contents(desk) == before, "{command:?} changed a file");
    let refused = output.status.code() == Some(1) && stderr(&output).contains(cause);
    assert!(refused, "{command:?}: {}", stderr(&output));
}

#[test]
fn no_output_may_be_an_input_under_any_name() {
    let (desk, listener) = (desk(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let port = listener.local_addr().unwrap().port();
    let (serve, replay) =
        (format!("serve --port {port}"), format!("replay --url http://127.0.0.1:{port}"));
    let (simulate, profile) = (format!("simulate {MACHINE} {LOAD}"), "profiles/h100.toml");
    let model = |model: &str| format!("simulate --hardware h100 {LOAD} --model {model}");
    let cases = [
        ("trace convert t.jsonl --limit 1 -o t.jsonl".into(), "the trace"),
        ("trace convert t.jsonl --limit 1 -o weka/../t.jsonl".into(), "the trace"),
        ("trace convert t.jsonl --limit 1 -o hard".into(), "the trace"),
        ("trace convert soft --limit 1 -o t.jsonl".into(), "the trace"),
        ("trace convert empty t.jsonl -o soft".into(), "the trace"),
        ("trace convert weka -o weka/a.json".into(), "the trace"),
        ("trace convert t.jsonl --tokenizer model -o model/tokenizer.json".into(), "--tokenizer"),
        (format!("simulate weka {MACHINE} --timeline hard-weka"), "the trace"),
        (format!("{simulate} --config c.toml --rows c.toml"), "--config"),
        (format!("{simulate} --config self.toml"), "--config"),
        (format!("{simulate} --prices prices.toml --html prices.toml"), "--prices"),
        (format!("{} --rows model/here/config.json", model("model")), "--model"),
        (format!("{} --rows cached", model("org/tiny")), "--model"),
        (format!("{} --rows token", model("org/tiny")), "--model"),
        (
            format!("plan t.jsonl --model model --hardware b200,{profile} --html {profile}"),
            "--hardware",
        ),
        (
            format!(
                "compare t.jsonl {MACHINE} --vary prices=default,prices.toml --html prices.toml"
            ),
            "--prices",
        ),
        (format!("calibrate empty --hardware {profile} --output profiles"), "--hardware"),
        ("calibrate --measure model --config c.toml --name c --output .".into(), "--config"),
        (format!("{replay} t.jsonl --rows hard"), "the trace"),
        (format!("{replay} t.jsonl --ca-cert token --html token"), "--ca-cert"),
        (format!("{serve} model --chat-template empty --record empty"), "--chat-template"),
        (format!("{serve} model --kv-secret-file new --record dangling"), "--kv-secret-file"),
    ];
    for (arguments, input) in cases {
        let of = if input.starts_with('-') { "the file of " } else { "" };
        let cause = format!("would overwrite {of}{input}");
        assert_refused(desk.path(), command(desk.path(), &arguments), &cause);
    }

    let (desk, trace) = (desk.path(), desk.path().join("t.jsonl"));
    let mut by_variable = command(desk, &format!("{simulate} --rows c.toml"));
    by_variable.env("TERRACE_CONFIG", "c.toml");
    assert_refused(desk, by_variable, "--rows c.toml would overwrite the file of --config");
    let mut from_stdin = command(desk, "trace convert - --limit 1 -o t.jsonl");
    from_stdin.stdin(File::open(&trace).unwrap());
    assert_refused(desk, from_stdin, "would overwrite the trace");
    let mut appended = command(desk, "trace convert t.jsonl");
    appended.stdout(File::options().append(true).open(&trace).unwrap());
    assert_refused(desk, appended, "stdout would overwrite the trace");
}

#[test]
fn no_two_outputs_may_be_one_file() {
    let desk = desk();
    let simulate = |flags| command(desk.path(), &format!("simulate {MACHINE} {LOAD} {flags}"));
    for flags in [
        "--rows new --html ./new",
        "--rows dangling --timeline weka/../new",
        "--html t.jsonl --timeline hard",
    ] {
        assert_refused(desk.path(), simulate(flags), "are the same file");
    }
    let mut redirected = simulate("--json --rows empty");
    redirected.stdout(File::create(desk.path().join("empty")).unwrap());
    assert_refused(desk.path(), redirected, "--rows empty and stdout are the same file");
}

#[test]
fn an_output_that_only_resembles_an_input_is_written() {
    let desk = desk();
    for arguments in [
        "trace synth chat --requests 2 -o chat".into(),
        format!("simulate {MACHINE} {LOAD} --rows h100 --html /dev/null --timeline /dev/null"),
        format!("simulate --model model --hardware h100 {LOAD} --timeline model/timeline.json"),
        "trace convert t.jsonl -o dangling".into(),
    ] {
        run(desk.path(), &arguments);
        run(desk.path(), &arguments);
    }
    assert!(desk.path().join("dangling").is_symlink() && desk.path().join("new").is_file());
}

#[test]
fn what_is_replaced_keeps_its_permissions() {
    let desk = desk();
    let at = |name: &str| desk.path().join(name);
    let mode = |name: &str| at(name).metadata().unwrap().permissions().mode() & 0o777;
    for wanted in [0o600, 0o666, 0o440] {
        let folder = format!("quantized-{wanted}");
        fs::create_dir(at(&folder)).unwrap();
        fs::set_permissions(at(&folder), PermissionsExt::from_mode(wanted | 0o700)).unwrap();
        run(desk.path(), &format!("quantize model --quant fp8 -o {folder}"));
        assert_eq!(mode(&folder), wanted | 0o700);

        let files = ["out.gz", "rows", "page", "new"];
        for file in files {
            fs::write(at(file), "").unwrap();
            fs::set_permissions(at(file), PermissionsExt::from_mode(wanted)).unwrap();
        }
        run(desk.path(), "trace convert t.jsonl -o out.gz");
        run(
            desk.path(),
            &format!("simulate {MACHINE} {LOAD} --rows rows --html page --timeline dangling"),
        );
        for file in files {
            assert!(mode(file) == wanted && at(file).metadata().unwrap().len() > 0, "{file}");
        }
    }
    run(desk.path(), "trace convert t.jsonl -o fresh");
    assert_eq!(mode("fresh"), mode("empty"), "a new file follows the umask");
}

/// Starts a command that reads the pipe `name`, and returns once it waits there for ever.
fn stuck_at(folder: &Path, name: &str, arguments: &str) -> (Child, File) {
    let child = command(folder, arguments).stderr(Stdio::null()).spawn().unwrap();
    (child, File::options().write(true).open(folder.join(name)).unwrap())
}

fn make_pipe(path: &Path) {
    assert!(Command::new("mkfifo").arg(path).status().unwrap().success());
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap().flatten();
    entries.map(|entry| entry.file_name().into_string().unwrap()).collect()
}

#[test]
fn a_signal_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out");
    fs::create_dir(&out).unwrap();
    fs::write(out.join("page"), "old").unwrap();
    make_pipe(&folder.path().join("trace"));
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGKILL] {
        // This command opens its output before it reads the trace.
        let arguments = format!("compare trace {MACHINE} --html out/page");
        let (mut child, pipe) = stuck_at(folder.path(), "trace", &arguments);
        // SAFETY: the call touches no memory, and the id is that of a child that was not waited for.
        assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
        // Under `nohup` the signal is ignored, and the empty trace ends the command.
        drop(pipe);
        assert!(!child.wait().unwrap().success());
        assert_eq!(names(&out), ["page"], "signal {signal}");
        assert_eq!(fs::read_to_string(out.join("page")).unwrap(), "old");
    }
}

#[test]
fn quantize_removes_what_a_killed_run_left_but_not_the_work_of_a_live_one() {
    let desk = desk();
    let (desk, out) = (desk.path(), desk.path().join("out"));
    fs::create_dir(desk.join("endless")).unwrap();
    make_pipe(&desk.join("endless/config.json"));
    let arguments = "quantize endless --quant fp8 -o out/small";
    let (mut child, _pipe) = stuck_at(desk, "endless/config.json", arguments);
    run(desk, "quantize model --quant fp8 -o out/small");
    let while_alive = names(&out).len();
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(while_alive, 2);

    fs::remove_dir_all(out.join("small")).unwrap();
    run(desk, "quantize model --quant fp8 -o out/small");
    assert_eq!(names(&out), ["small"]);
}

#[test]
fn an_output_that_is_stdout_appends_as_the_shell_asked() {
    let desk = desk();
    let log = desk.path().join("log");
    fs::write(&log, "kept\n").unwrap();
    let mut convert = command(desk.path(), "trace convert t.jsonl -o /dev/stdout");
    assert!(
        convert
            .stdout(File::options().append(true).open(&log).unwrap())
            .status()
            .unwrap()
            .success()
    );
    let trace = run(desk.path(), "trace convert t.jsonl -o -");
    assert_eq!(fs::read(log).unwrap(), [b"kept\n", &trace[..]].concat());
}
