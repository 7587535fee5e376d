//! The events, and the wrk scripts that send them.

pub const TENANT_COUNT: u64 = 10_000;

/// An event of about 170 bytes of JSON. `units` is always 1, so a total is also a count.
#[derive(Clone, serde::Deserialize)]
#[expect(dead_code, reason = "every contender decodes every field")]
pub struct Event {
    id: String,
    pub tenant: String,
    product: String,
    region: String,
    pub units: u64,
    at: i64,
}

/// Returns a script that cycles through one request for each tenant. `expression` builds it from the tenant's `index`.
fn format_script(expression: &str) -> String {
    format!(
        r#"
        function get_tenant(index) return string.format("tenant-%012d", index * 7919 % {TENANT_COUNT}) end
        function format_event(index)
            return string.format('{{"id":"0b7e5c1a-93d4-4f60-a2b8-%012d","tenant":"%s","product":"object-storage",'
                .. '"region":"europe-west4","units":1,"at":1799000000000}}\n', index, get_tenant(index))
        end
        function format_post(first, count)
            local lines = {{}}
            for offset = 1, count do lines[offset] = format_event(first + offset) end
            return wrk.format("POST", "/events", nil, table.concat(lines))
        end
        local requests, sent = {{}}, 0
        function request()
            sent = sent + 1
            local index = sent % {TENANT_COUNT}
            requests[index] = requests[index] or {expression}
            return requests[index]
        end"#
    )
}

/// Returns a script that posts `event_count` events in each request. Requests with the same events share one string.
pub fn format_post_script(event_count: u64) -> String {
    let body_count = TENANT_COUNT / event_count;
    format_script(&format!("requests[index % {body_count}] or format_post(index * {event_count}, {event_count})"))
}

pub fn format_query_script() -> String {
    format_script(r#"wrk.format("GET", "/usage/" .. get_tenant(index))"#)
}
