//! Any policy is read or refused, and one that is read decides any request. The input is a policy, `|`, and a request.
#![no_main]

use cloakroom_policies::Effect;
use cloakroom_policies::xacml::{Decision, Document, ROLE, Request};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let text = String::from_utf8_lossy(input);
    let (policy, request) = text.rsplit_once('|').unwrap_or((&text, ""));
    let request = Request::from_xml(request, 1_800_000_000).unwrap_or_default();
    let Ok(document) = Document::try_from(policy.to_owned()) else { return };
    document.names(ROLE);
    if let Decision::Decided(Effect::Grant, obligations) = document.decide(&request) {
        assert!(obligations.iter().all(|id| document.obligations().contains(&id.as_str())));
    }
});
