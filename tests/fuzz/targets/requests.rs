//! The requests that are parsed from a connection's bytes do not depend on packet boundaries.

#![no_main]

use spoutline::listener::fuzz::read_requests;

fn parse_requests(bytes: &[u8], packet: usize) -> (Vec<String>, Result<(), u16>) {
    let mut requests = Vec::new();
    let end = read_requests(bytes.chunks(packet), |request| {
        assert!(!request.method().is_empty() && request.body().len() <= 256);
        let (query, headers): (Vec<_>, Vec<_>) = (request.query_pairs().collect(), request.headers().collect());
        assert!(headers.iter().all(|(_, value)| !value.contains(&b'\r') && !value.contains(&b'\n')));
        requests.push(format!("{:?}", (request.method(), request.path(), query, headers, request.body())));
    });
    (requests, end)
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&selector, rest)) = data.split_first() else { return };
    // A fuzzer is slow to find a valid head by itself.
    let start = [
        "",
        "POST / HTTP/1.1\r\nHost: test\r\n",
        "PUT / HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\n",
        "POST /",
    ];
    let bytes = [start[usize::from(selector % 4)].as_bytes(), rest].concat();
    let (unsplit, split) = (parse_requests(&bytes, usize::MAX), parse_requests(&bytes, usize::from(selector / 4) + 1));
    assert_eq!(unsplit.0, split.0);
    // Which error is reported first may depend on how many bytes have arrived.
    assert_eq!(unsplit.1.is_ok(), split.1.is_ok());
});
