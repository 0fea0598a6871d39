//! Downloads, from a server on this machine.

use terrace_loadgen::fetch::{FetchError, Fetched, fetch};
use terrace_traces::catalog::PublicTrace;

use crate::wire::{self, Reply, Request};

#[tokio::test]
async fn only_the_file_with_the_right_checksum_is_kept() {
    let script = |request: Request| match request.path.as_str() {
        "/makers/t.csv" => Reply::plain(200, "abc"),
        "/changed/t.csv" => Reply::plain(200, "abd"),
        "/longer/t.csv" => Reply::plain(200, "abcd"),
        _ => Reply::plain(404, "no"),
    };
    let server = format!("http://{}", wire::serve(|socket| socket, script).unwrap());
    let trace = PublicTrace {
        url: format!("{server}/makers/t.csv"),
        bytes: 3,
        // The first example of FIPS 180.
        sha256: "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad".into(),
        ..PublicTrace::named("mooncake-conversation").unwrap()
    };
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved");
    for (mirror, said) in [("changed", "checksum"), ("longer/", "longer than 3"), ("gone", "404")] {
        let error =
            fetch(&trace, Some(&format!("{server}/{mirror}")), &path, drop).await.unwrap_err();
        assert!(error.to_string().contains(said), "{error}");
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
    assert_eq!(fetch(&trace, None, &path, drop).await.unwrap(), Fetched::Downloaded);
    assert_eq!(std::fs::read(&path).unwrap(), b"abc");
    assert_eq!(fetch(&trace, None, &path, drop).await.unwrap(), Fetched::AlreadyThere);

    std::fs::write(&path, "mine").unwrap();
    assert!(matches!(fetch(&trace, None, &path, drop).await, Err(FetchError::Occupied(_))));
    assert_eq!(std::fs::read(&path).unwrap(), b"mine");
}
