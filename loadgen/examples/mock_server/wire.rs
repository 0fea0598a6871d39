//! An HTTP/1.1 server that plays back a script for each request, packet by packet.
//!
//! Each connection has a thread, so a pause is as exact as the system's sleep.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

/// A request as it came.
#[derive(Debug, Clone)]
pub(crate) struct Request {
    pub(crate) path: String,
    /// Names are in lower case.
    pub(crate) headers: Vec<(String, String)>,
    pub(crate) body: Value,
    pub(crate) at: Instant,
}

impl Request {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(other, _)| other == name).map(|(_, value)| value.as_str())
    }

    /// The ids of its prompt, or the words of its text.
    pub(crate) fn prompt(&self) -> Vec<String> {
        let content = &self.body["messages"][0]["content"];
        match [&self.body["prompt"], content, &content[0]["text"]].map(Value::as_str) {
            [Some(text), ..] | [_, Some(text), _] | [.., Some(text)] => {
                text.split_whitespace().map(str::to_owned).collect()
            }
            _ => {
                self.body["prompt"].as_array().into_iter().flatten().map(Value::to_string).collect()
            }
        }
    }

    pub(crate) fn max_tokens(&self) -> u64 {
        self.body["max_tokens"]
            .as_u64()
            .or(self.body["max_completion_tokens"].as_u64())
            .unwrap_or(1)
    }
}

/// A response: pieces of its body, each with its time after the request.
pub(crate) struct Reply {
    status: u16,
    content_type: &'static str,
    pieces: Vec<(Duration, String)>,
    /// Whether the connection is closed before the body's end.
    pub(crate) is_cut: bool,
}

impl Reply {
    pub(crate) fn plain(status: u16, body: impl ToString) -> Self {
        Self { status, content_type: "application/json", ..Self::stream() }.raw(0, body.to_string())
    }

    pub(crate) fn stream() -> Self {
        Self { status: 200, content_type: "text/event-stream", pieces: Vec::new(), is_cut: false }
    }

    pub(crate) fn raw(mut self, at_ms: u64, text: impl Into<String>) -> Self {
        self.pieces.push((Duration::from_millis(at_ms), text.into()));
        self
    }

    pub(crate) fn event(self, at_ms: u64, data: impl std::fmt::Display) -> Self {
        self.raw(at_ms, format!("data: {data}\n\n"))
    }

    /// A whole answer to `request`: one token at `first_ms`, and the others `gap_ms` apart.
    pub(crate) fn answer(request: &Request, first_ms: u64, gap_ms: u64) -> Self {
        let (input, output) = (request.prompt().len(), request.max_tokens());
        let (object, token) = match request.path.ends_with("/chat/completions") {
            true => ("chat.completion.chunk", r#""delta":{"content":" so"}"#),
            false => ("text_completion", r#""text":" so""#),
        };
        let mut reply = Self::stream();
        for index in 0..output {
            let reason = if index + 1 == output { r#""length""# } else { "null" };
            let choice = format!(r#"{{"index":0,{token},"finish_reason":{reason}}}"#);
            let chunk = format!(r#"{{"id":"mock","object":"{object}","choices":[{choice}]}}"#);
            reply = reply.event(first_ms + index * gap_ms, chunk);
        }
        let usage = json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": input as u64 + output});
        reply
            .event(0, json!({"id": "mock", "object": object, "choices": [], "usage": usage}))
            .event(0, "[DONE]")
    }

    /// Pieces that are due together leave in one packet.
    fn play(&self, start: Instant, out: &mut impl Write) -> io::Result<()> {
        let Self { status, content_type, .. } = self;
        let mut packet = format!(
            "HTTP/1.1 {status} Scripted\r\ncontent-type: {content_type}\r\ntransfer-encoding: chunked\r\n\r\n"
        );
        for (at, text) in &self.pieces {
            if start.elapsed() < *at {
                out.write_all(std::mem::take(&mut packet).as_bytes())?;
                out.flush()?;
                std::thread::sleep(at.saturating_sub(start.elapsed()));
            }
            packet += &format!("{:x}\r\n{text}\r\n", text.len());
        }
        packet += if self.is_cut { "" } else { "0\r\n\r\n" };
        out.write_all(packet.as_bytes())?;
        out.flush()
    }
}

/// Serves `script` on a free loopback port until the process ends. `wrap` may add TLS.
pub(crate) fn serve<S: Read + Write>(
    wrap: impl Fn(TcpStream) -> S + Send + Sync + 'static,
    script: impl Fn(Request) -> Reply + Send + Sync + 'static,
) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    let shared = Arc::new((wrap, script));
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let shared = Arc::clone(&shared);
            std::thread::spawn(move || {
                let (wrap, script) = &*shared;
                socket.set_nodelay(true)?;
                converse(BufReader::new(wrap(socket)), script)
            });
        }
    });
    Ok(address)
}

fn converse(
    mut stream: BufReader<impl Read + Write>,
    script: impl Fn(Request) -> Reply,
) -> io::Result<()> {
    loop {
        let request = read_request(&mut stream)?;
        let start = request.at;
        let reply = script(request);
        reply.play(start, stream.get_mut())?;
        if reply.is_cut {
            return Ok(());
        }
    }
}

fn read_request(stream: &mut impl BufRead) -> io::Result<Request> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        if stream.read_until(b'\n', &mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut parsed = httparse::Request::new(&mut headers);
    parsed.parse(&head).map_err(io::Error::other)?;
    let text = |header: &httparse::Header| String::from_utf8_lossy(header.value).into_owned();
    let mut request = Request {
        path: parsed.path.unwrap_or_default().to_owned(),
        headers: parsed
            .headers
            .iter()
            .map(|header| (header.name.to_lowercase(), text(header)))
            .collect(),
        body: Value::Null,
        at: Instant::now(),
    };
    let mut body =
        vec![0; request.header("content-length").and_then(|n| n.parse().ok()).unwrap_or(0)];
    stream.read_exact(&mut body)?;
    request.body = serde_json::from_slice(&body).unwrap_or_default();
    Ok(request)
}
