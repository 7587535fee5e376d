//! Authorization and origin checks.

use spoutline::net::{Auth, Denied, Origins};

use crate::client::build_post;
use crate::support::*;

in_both_modes! {
    fn bearer_token_comes_in_a_header_or_the_query(mode) {
        let fixture = start_numbers_job(mode.bind().auth(Auth::bearer("s3+cr/t=\n").or(Auth::bearer("old"))));
        for headers in [
            &[][..],
            &["Authorization: Bearer s3+cr/t"],
            &["Authorization: Basic s3+cr/t="],
            &["Authorization: Bearer"],
        ] {
            assert_eq!(
                fixture.request(build_post("/", headers, "0")).assert_status(401).header("www-authenticate"),
                Some("Bearer")
            );
        }
        fixture.request(build_post("/?access_token=wrong", &[], "0")).assert_status(401);
        fixture
            .request("POST / HTTP/1.1\r\nHost: test\r\nExpect: 100-continue\r\nContent-Length: 999999\r\n\r\n")
            .assert_status(401);
        fixture.request(build_post("/", &["authorization: bearer  s3+cr/t="], "1")).assert_status(200);
        fixture.request(build_post("/?a=b&access_token=s3+cr/t=", &[], "2")).assert_status(200);
        fixture.request(build_post("/?access_token=s3%2Bcr%2Ft%3D", &[], "3")).assert_status(200);
        fixture.request(build_post("/", &["Authorization: Bearer old"], "4")).assert_status(200);
        assert_eq!(fixture.items.take(), [1, 2, 3, 4]);
    }

    fn empty_token_or_secret_rejects_every_request(mode) {
        let fixture = start_job(mode.bind().auth(Auth::bearer("").or(Auth::hmac_sha256("X-Sig", ""))), |listener| {
            listener.text("/")
        });
        let empty_body_signature = "X-Sig: b613679a0814d9ec772f95d778c35fc5ff1697c493715653c6c712144292c5ad";
        fixture.request(build_post("/?access_token=", &[empty_body_signature], "")).assert_status(401);
    }

    fn webhook_signature_covers_the_body(mode) {
        // RFC 4231, test case 2.
        let body = "what do ya want for nothing?";
        let hex = "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843";
        let fixture =
            start_job(mode.bind(), |listener| listener.text("/").auth(Auth::hmac_sha256("X-Signature", "Jefe")));
        let post_signed =
            |signature: &str, body| fixture.request(build_post("/", &[&format!("x-signature: {signature}")], body));
        fixture.post(body).assert_status(401).assert_body_contains("missing");
        post_signed(hex, "what do ya want for nothing!").assert_status(401).assert_body_contains("wrong");
        post_signed(&hex[..32], body).assert_status(401);
        post_signed("", body).assert_status(401);
        post_signed("é?", body).assert_status(401);
        for signature in
            [hex, &format!("sha256={}", hex.to_uppercase()), "W9zBRr9gdU5qBCQmCJV1x1oAPwidJzmDnexYuWTsOEM="]
        {
            post_signed(signature, body).assert_status(200);
        }
        assert_eq!(fixture.items.take(), [body; 3]);
    }

    fn hook_sees_the_raw_body_and_adds_to_the_listeners_rule(mode) {
        let hook = Auth::custom(|request| match request.body() {
            b"boom" => panic!("in the hook"),
            body if body == gzip("1") => Ok(()),
            _ => Err(Denied::forbidden("not today")),
        });
        let fixture = start_job(mode.bind().auth(Auth::bearer("t")), |listener| listener.json::<u64>("/").auth(hook));
        fixture.request(build_post("/", &["Content-Encoding: gzip"], gzip("1"))).assert_status(401);
        fixture.request(build_post("/?access_token=t", &[], "1")).assert_status(403).assert_body_contains("not today");
        fixture.request(build_post("/?access_token=t", &[], "boom")).assert_status(500);
        assert_eq!(fixture.collect_items(build_post("/?access_token=t", &["Content-Encoding: gzip"], gzip("1"))), [1]);
    }

    fn only_same_origin_is_allowed_by_default(mode) {
        let fixture = mode.start_numbers_job();
        for origin in ["http://other", "null", "http://test:81", "http://test.other", "http://tëst", ""] {
            let reply = fixture.request(build_post("/", &[&format!("Origin: {origin}")], "0")).assert_status(403);
            assert_eq!(reply.header("access-control-allow-origin"), None);
        }
        fixture.request(build_post("/", &["Sec-Fetch-Site: cross-site"], "0")).assert_status(403);
        fixture.request("OPTIONS / HTTP/1.1\r\nHost: test\r\nOrigin: http://other\r\nAccess-Control-Request-Method: POST\r\n\r\n").assert_status(403);
        fixture.request(build_post("/", &["Origin: http://test"], "1")).assert_status(200);
        fixture
            .request(build_post("/", &["Origin: https://public.example", "Sec-Fetch-Site: same-origin"], "2"))
            .assert_status(200);
        assert_eq!(fixture.items.take(), [1, 2]);
    }

    fn allowed_origin_gets_preflight_and_cors_headers_on_errors_too(mode) {
        let origins = Origins::allow(["HTTPS://App.example:443/"]).unwrap();
        let fixture = start_numbers_job(mode.bind().origins(origins).auth(Auth::bearer("t")));
        let origin = "Origin: https://app.example";
        let preflight_headers = "Access-Control-Request-Method: PUT\r\nAccess-Control-Request-Headers: authorization";
        let preflight = fixture
            .request(format!("OPTIONS / HTTP/1.1\r\nHost: test\r\n{origin}\r\n{preflight_headers}\r\n\r\n"))
            .assert_status(204);
        assert_eq!(preflight.header("access-control-allow-headers"), Some("authorization"));
        assert!(preflight.header("access-control-allow-methods").unwrap().contains("PUT"));
        for reply in [
            preflight,
            fixture.request(build_post("/", &[origin], "1")).assert_status(401),
            fixture.request(build_post("/?access_token=t", &[origin], "x")).assert_status(400),
            fixture.request(build_post("/?access_token=t", &[origin], "1")).assert_status(200),
        ] {
            assert_eq!(reply.header("access-control-allow-origin"), Some("https://app.example"));
            assert_eq!(reply.header("vary"), Some("Origin"));
        }
        fixture.request(build_post("/?access_token=t", &["Origin: http://app.example"], "1")).assert_status(403);

        let open = start_numbers_job(mode.bind().origins(Origins::any()));
        let reply = open.request(build_post("/", &["Origin: null"], "1")).assert_status(200);
        assert_eq!(reply.header("access-control-allow-origin"), Some("*"));
        assert_eq!(reply.header("access-control-allow-credentials"), None);
    }
}

#[test]
fn invalid_origin_is_a_configuration_error() {
    for entry in ["app.example", "*", "https://*.example", "https://app.example/page"] {
        assert!(Origins::allow([entry]).unwrap_err().to_string().contains(entry));
    }
}
