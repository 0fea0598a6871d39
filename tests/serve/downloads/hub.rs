//! A hub on loopback that has one model, and fails on request. Like the real one, it redirects a
//! small file to itself and a large one to a store on another port.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use sha2::Digest;

use crate::process::TINY;

pub(super) const MODEL: &str = "org/tiny";
pub(super) const COMMIT: &str = "1111111111111111111111111111111111111111";
pub(super) const PAGE: &[u8] = b"<html>Something went wrong</html>";

pub(super) type Files = BTreeMap<String, Vec<u8>>;

#[derive(Clone, Debug)]
pub(super) struct Request {
    pub(super) method: String,
    pub(super) file: String,
    pub(super) at_store: bool,
    pub(super) authorization: Option<String>,
    /// Where the range starts.
    pub(super) from: Option<usize>,
}

#[derive(Clone)]
pub(super) enum Fault {
    /// An error page with this status and these header lines.
    Status(u16, &'static str),
    /// Other bytes, with a 200.
    Body(Vec<u8>),
    /// The connection ends after so many bytes of the body.
    Cut(usize),
    /// The connection stays open and silent after so many.
    Stall(usize),
}

#[derive(Default)]
pub(super) struct State {
    pub(super) commits: BTreeMap<String, Files>,
    pub(super) refs: BTreeMap<String, String>,
    /// Answer as a plain mirror: no redirects, and a bare 404.
    pub(super) is_mirror: bool,
    pub(super) ignores_ranges: bool,
    /// Etags in place of the true ones, by file.
    pub(super) etags: BTreeMap<String, String>,
    /// A method, a file or `*`, what goes wrong, and how many more times.
    pub(super) faults: Vec<(&'static str, &'static str, Fault, usize)>,
    pub(super) requests: Vec<Request>,
    store: String,
}

pub(super) struct Hub {
    pub(super) url: String,
    state: Arc<Mutex<State>>,
}

pub(super) fn tiny() -> Files {
    let files = std::fs::read_dir(TINY).unwrap().map(Result::unwrap);
    files
        .map(|f| (f.file_name().into_string().unwrap(), std::fs::read(f.path()).unwrap()))
        .collect()
}

pub(super) fn etag(file: &str, bytes: &[u8]) -> String {
    let hash = match file.ends_with(".safetensors") {
        true => sha2::Sha256::digest(bytes).to_vec(),
        false => sha1::Sha1::digest([format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat())
            .to_vec(),
    };
    hash.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Hub {
    pub(super) fn new() -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let [url, store] = [false, true].map(|at_store| {
            let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), state.clone());
            let url = format!("http://{}", listener.local_addr().unwrap());
            std::thread::spawn(move || {
                for stream in listener.incoming() {
                    let state = state.clone();
                    std::thread::spawn(move || serve(stream.unwrap(), &state, at_store));
                }
            });
            url
        });
        let hub = Self { url, state };
        hub.state().store = store;
        hub.publish("main", COMMIT, tiny());
        hub
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(super) fn publish(&self, name: &str, commit: &str, files: Files) {
        let mut state = self.state();
        state.commits.insert(commit.into(), files);
        state.refs.insert(name.into(), commit.into());
    }

    pub(super) fn fail(
        &self,
        method: &'static str,
        file: &'static str,
        fault: Fault,
        times: usize,
    ) {
        self.state().faults.push((method, file, fault, times));
    }

    /// Forgets the faults and the requests so far.
    pub(super) fn reset(&self) {
        let mut state = self.state();
        state.faults.clear();
        state.requests.clear();
    }

    /// The requests for a file's bytes: the file, and where its range starts.
    pub(super) fn downloads(&self) -> Vec<(String, usize)> {
        let state = self.state();
        let gets = state.requests.iter().filter(|request| request.method == "GET");
        let first_hops = gets.filter(|request| !request.at_store && !request.file.starts_with('/'));
        first_hops.map(|request| (request.file.clone(), request.from.unwrap_or(0))).collect()
    }

    /// Where each download of `file` started.
    pub(super) fn starts(&self, file: &str) -> Vec<usize> {
        self.downloads().into_iter().filter(|(name, _)| name == file).map(|(_, at)| at).collect()
    }
}

struct Reply {
    status: u16,
    headers: String,
    body: Vec<u8>,
    fault: Option<Fault>,
}

fn serve(mut stream: TcpStream, state: &Mutex<State>, at_store: bool) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(start) = lines.first() else { return };
    let [method, path, _] = start.split(' ').collect::<Vec<_>>()[..] else { return };
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
    let range = header("range: bytes=").map(|range| range.trim_end_matches('-').parse().unwrap());
    let request = Request {
        method: method.into(),
        file: String::new(),
        at_store,
        authorization: header("authorization: ").map(String::from),
        from: range,
    };
    let Reply { status, headers, body, fault } = state.lock().unwrap().answer(request, path);
    let length = body.len();
    let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {length}\r\n");
    let sent = match fault {
        _ if method == "HEAD" => 0,
        Some(Fault::Cut(bytes) | Fault::Stall(bytes)) => bytes.min(length),
        _ => length,
    };
    stream.write_all(&[head.as_bytes(), headers.as_bytes(), b"\r\n", &body[..sent]].concat()).ok();
    if let Some(Fault::Stall(_)) = fault {
        std::io::copy(&mut stream, &mut std::io::sink()).ok();
    }
}

impl State {
    fn answer(&mut self, request: Request, path: &str) -> Reply {
        let page = |status, headers: &str| Reply {
            status,
            headers: headers.into(),
            body: PAGE.into(),
            fault: None,
        };
        let missing = |mirror: bool, code: &str| match mirror {
            true => page(404, ""),
            false => page(404, &format!("x-error-code: {code}\r\n")),
        };
        let (resolve, moved) = (format!("/{MODEL}/resolve/"), path.strip_prefix("/moved/"));
        let Some((revision, file)) =
            moved.or(path.strip_prefix(&resolve)).and_then(|rest| rest.split_once('/'))
        else {
            return missing(self.is_mirror, "RepoNotFound");
        };
        let logged = if moved.is_some() { format!("/moved/{file}") } else { file.into() };
        self.requests.push(Request { file: logged, ..request.clone() });

        // The hub itself fails a HEAD. A GET fails where the bytes come from.
        let is_last_hop = moved.is_some() || self.is_mirror;
        let fault = self.faults.iter_mut().find(|(method, name, _, times)| {
            let is_here = if *method == "HEAD" { moved.is_none() } else { is_last_hop };
            *method == request.method && [file, "*"].contains(name) && *times > 0 && is_here
        });
        let fault = fault.map(|(_, _, fault, times)| {
            *times -= 1;
            fault.clone()
        });
        if let Some(Fault::Status(status, headers)) = fault {
            return page(status, headers);
        }
        let revision = revision.replace("%2F", "/");
        let commit = self.refs.get(&revision).unwrap_or(&revision);
        let Some(files) = self.commits.get(commit) else {
            return missing(self.is_mirror, "RevisionNotFound");
        };
        let Some(bytes) = files.get(file) else { return missing(self.is_mirror, "EntryNotFound") };
        let etag = self.etags.get(file).cloned().unwrap_or_else(|| etag(file, bytes));
        let mut headers = format!("x-repo-commit: {commit}\r\n");
        if !is_last_hop {
            let is_large = file.ends_with(".safetensors");
            let host = if is_large { &self.store[..] } else { "" };
            headers +=
                &format!("x-linked-etag: \"{etag}\"\r\nlocation: {host}/moved/{commit}/{file}\r\n");
            if is_large {
                headers += &format!("x-linked-size: {}\r\n", bytes.len());
            }
            return page(if is_large { 302 } else { 307 }, &headers);
        }
        // The store's etag looks like a SHA-256, and is not that of the file.
        headers = match request.at_store {
            true => format!("etag: \"{}\"\r\n", "ab".repeat(32)),
            false => format!("{headers}etag: W/\"{etag}\"\r\n"),
        };
        match (fault, request.from.filter(|_| !self.ignores_ranges)) {
            (Some(Fault::Body(body)), _) => Reply { status: 200, headers, body, fault: None },
            (fault, None) => Reply { status: 200, headers, body: bytes.clone(), fault },
            (fault, Some(from)) => {
                headers +=
                    &format!("content-range: bytes {from}-{}/{}\r\n", bytes.len() - 1, bytes.len());
                Reply { status: 206, headers, body: bytes[from..].into(), fault }
            }
        }
    }
}
