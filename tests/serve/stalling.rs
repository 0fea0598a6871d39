//! Clients that are slow, idle or deaf.

use std::time::Duration;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use crate::client::Client;
use crate::scripted::{Gate, Setup};

async fn with_client_timeout(seconds: u64) -> (Client, Gate) {
    let mut setup = Setup::roomy();
    setup.options.client_timeout = Duration::from_secs(seconds);
    // Each chunk repeats the name, so a long one fills a socket sooner.
    setup.start(&"m".repeat(4000), b"a").await
}

async fn send(client: &Client, bytes: &str) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(64 << 10).unwrap();
    let address = client.url.trim_start_matches("http://").parse().unwrap();
    let mut stream = socket.connect(address).await.unwrap();
    stream.write_all(bytes.as_bytes()).await.unwrap();
    stream
}

async fn start_stream(client: &Client, max_tokens: usize) -> TcpStream {
    let body = json!({"prompt": "?", "max_tokens": max_tokens, "stream": true}).to_string();
    let head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length";
    send(client, &format!("{head}: {}\r\n\r\n{body}", body.len())).await
}

/// All that the server sends before it closes the connection.
async fn rest(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    let read = tokio::time::timeout(Duration::from_secs(120), stream.read_to_end(&mut bytes));
    read.await.expect("the server never hung up").ok();
    String::from_utf8(bytes).unwrap()
}

#[tokio::test]
async fn a_client_that_is_silent_or_stops_halfway_is_dropped_but_one_that_waits_for_us_is_not() {
    let (client, gate) = with_client_timeout(1).await;
    let waiting = start_stream(&client, 3).await;
    let silent = send(&client, "").await;
    let half_head = send(&client, "POST /tokenize HTTP/1.1\r\nHo").await;
    let half_body = send(&client, "POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n{").await;
    let idle = send(&client, "GET /health HTTP/1.1\r\n\r\n").await;
    assert_eq!([rest(silent).await, rest(half_head).await], ["", ""]);
    assert!(rest(half_body).await.starts_with("HTTP/1.1 408"));
    assert!(rest(idle).await.starts_with("HTTP/1.1 200"));
    drop(gate);
    assert_eq!(rest(waiting).await.matches(r#""text":"a""#).count(), 3);
}

#[tokio::test]
async fn a_body_that_trickles_in_runs_out_of_time() {
    let (client, _gate) = with_client_timeout(1).await;
    let mut stream = send(&client, "POST /tokenize HTTP/1.1\r\nContent-Length: 999\r\n\r\n").await;
    let mut sent = 0;
    while sent < 999 && stream.write_all(b" ").await.is_ok() {
        tokio::time::sleep(Duration::from_millis(50)).await;
        sent += 1;
    }
    assert!(sent < 999);
    client.until_metric("terrace_clients_timed_out_total", 1.0).await;
}

#[tokio::test]
async fn a_client_that_stops_reading_is_cut_off_while_others_are_served() {
    let (client, _) = with_client_timeout(600).await;
    let deaf = start_stream(&client, 500_000).await;
    client.until_metric("vllm:num_requests_running", 1.0).await;
    let other = client.complete(json!({"prompt": "?", "max_tokens": 50})).await;
    assert_eq!(other["usage"]["completion_tokens"], 50);

    client.until_metric("terrace_requests_failed_total", 1.0).await;
    client.until_settled().await;
    assert!(client.metric("vllm:generation_tokens_total").await < 40_000.0);
    assert!(rest(deaf).await.contains("client_too_slow"));
}

#[tokio::test]
async fn an_answer_that_is_left_unread_is_dropped_with_its_connection() {
    let (client, _) = with_client_timeout(1).await;
    let deaf = start_stream(&client, 8000).await;
    client.until_metric("terrace_clients_timed_out_total", 1.0).await;
    assert!(!rest(deaf).await.contains("[DONE]"));
}

#[tokio::test]
async fn a_connection_past_the_limit_waits_for_another_to_close() {
    let mut setup = Setup::default();
    (setup.options.max_connections, setup.options.client_timeout) = (1, Duration::from_secs(1));
    let (client, _gate) = setup.start("script", b"a").await;
    let silent = send(&client, "").await;
    assert_eq!(client.metric("terrace_connections").await, 1.0);
    assert_eq!(rest(silent).await, "");
}
