//! A server with scripted latencies and no model, for measuring load generators.
//!
//! `mock_server FIRST_MS GAP_MS` prints its address, and serves until its stdin is closed.

mod wire;

use wire::{Reply, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let numbers: Vec<u64> =
        std::env::args().skip(1).map(|ms| ms.parse()).collect::<Result<_, _>>()?;
    let [first_ms, gap_ms] = numbers[..] else {
        return Err("usage: mock_server FIRST_MS GAP_MS".into());
    };
    let script = move |request: Request| match request.path.as_str() {
        "/v1/models" => Reply::plain(200, r#"{"data":[{"id":"mock"}]}"#),
        "/v1/completions" | "/v1/chat/completions" => Reply::answer(&request, first_ms, gap_ms),
        _ => Reply::plain(404, "{}"),
    };
    println!("http://{}", wire::serve(|socket| socket, script)?);
    std::io::copy(&mut std::io::stdin(), &mut std::io::sink())?;
    Ok(())
}
