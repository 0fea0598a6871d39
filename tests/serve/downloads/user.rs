//! A user with a cache of their own, who runs commands against a mock hub.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::hub::{COMMIT, Files, Hub, MODEL, etag, tiny};
use crate::process::terrace;

pub(super) struct User {
    pub(super) hub: Hub,
    pub(super) home: TempDir,
}

impl User {
    pub(super) fn new() -> Self {
        Self { hub: Hub::new(), home: tempfile::tempdir().unwrap() }
    }

    /// One who has downloaded the model.
    pub(super) fn with_model() -> Self {
        let user = Self::new();
        succeeds(user.eval(""));
        user.hub.reset();
        user
    }

    pub(super) fn command(&self, arguments: &str) -> Command {
        let mut command = terrace(arguments);
        command.env_clear().env("HOME", self.home.path()).env("HF_ENDPOINT", &self.hub.url);
        command
    }

    /// A short command that needs every file of the model.
    pub(super) fn eval(&self, flags: &str) -> Command {
        let small = "--text LICENSE --window 16 --windows 1 --backend cpu --threads 1 --json";
        self.command(&format!("eval {MODEL} {small} {flags}"))
    }

    pub(super) fn offline(&self, flags: &str) -> Command {
        let mut command = self.eval(flags);
        command.env("HF_HUB_OFFLINE", "1");
        command
    }

    pub(super) fn cache(&self) -> PathBuf {
        self.home.path().join(".cache/huggingface/hub")
    }

    /// A path in the model's folder of the cache.
    pub(super) fn path(&self, path: &str) -> PathBuf {
        self.cache().join("models--org--tiny").join(path)
    }

    pub(super) fn blob(&self, file: &str) -> PathBuf {
        self.path("blobs").join(etag(file, &tiny()[file]))
    }

    pub(super) fn in_snapshot(&self, file: &str) -> PathBuf {
        self.path("snapshots").join(COMMIT).join(file)
    }

    /// Fills the cache as `huggingface_hub` does, with none of our notes.
    pub(super) fn cache_as_others_do(&self, files: &Files) {
        for folder in ["blobs", "refs", &format!("snapshots/{COMMIT}")] {
            fs::create_dir_all(self.path(folder)).unwrap();
        }
        fs::write(self.path("refs/main"), COMMIT).unwrap();
        for (file, bytes) in files {
            let etag = etag(file, bytes);
            fs::write(self.path("blobs").join(&etag), bytes).unwrap();
            std::os::unix::fs::symlink(format!("../../blobs/{etag}"), self.in_snapshot(file))
                .unwrap();
        }
    }

    /// Asserts that the snapshot is the model, and that no other blob lies about.
    #[track_caller]
    pub(super) fn assert_whole(&self) {
        for (file, bytes) in tiny() {
            assert!(fs::read(self.in_snapshot(&file)).unwrap() == bytes, "{file}");
        }
        assert_eq!(fs::read_dir(self.path("blobs")).unwrap().count(), tiny().len());
    }
}

/// The files under a folder, at any depth.
pub(super) fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// The stdout and the stderr of a command that must succeed.
#[track_caller]
pub(super) fn succeeds(mut command: Command) -> [String; 2] {
    let output = command.output().unwrap();
    let texts = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{}", texts[1]);
    texts
}

/// Asserts that a command fails with an error that has all these words.
#[track_caller]
pub(super) fn fails(mut command: Command, words: &[&str]) {
    let output = command.output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{words:?}: {log}");
    let error = log.split_once("error: ").unwrap().1;
    assert!(words.iter().all(|word| error.contains(word)), "{words:?}: {log}");
}
