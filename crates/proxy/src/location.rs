//! Where an upstream's redirect leads, for a program that knows the upstream only by its base URL.

use qharden_policy::egress::{Upstream, is_below};

/// `reference` came in the answer to a request for `target`. What lies below the upstream's URL goes below
/// `base_url`. Anything else becomes a whole URL, since the program would resolve it against the proxy's address.
pub(super) fn for_program(reference: &str, target: &str, upstream: &Upstream, base_url: &str) -> String {
    let origin = Upstream { base: String::new(), ..upstream.clone() };
    let (place, after) = reference.split_at(reference.find(['?', '#']).unwrap_or(reference.len()));
    let has_scheme = place.split('/').next().is_some_and(|first| first.contains(':'));
    let path = match place.split_once("//") {
        // The request's own path, which the program knows.
        _ if place.is_empty() => return reference.to_owned(),
        Some((scheme, rest)) if has_scheme || scheme.is_empty() => {
            let usual = if upstream.is_tls { "https:" } else { "http:" };
            let scheme = if has_scheme { scheme } else { usual };
            let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
            if Upstream::parse(&format!("{scheme}//{authority}")).as_ref() != Ok(&origin) {
                return format!("{scheme}//{rest}{after}");
            }
            path.to_owned()
        }
        _ if has_scheme => return reference.to_owned(),
        _ if place.starts_with('/') => place.to_owned(),
        _ => {
            let asked = target.split('?').next().unwrap_or_default();
            format!("{}/{place}", asked.rsplit_once('/').unwrap_or_default().0)
        }
    };
    match without_steps(&path) {
        path if is_below(&path, &upstream.base) => {
            format!("{base_url}{}{after}", &path[upstream.base.len()..])
        }
        path => format!("{origin}{path}{after}"),
    }
}

/// Resolves the `.` and `..` of a path that is empty or starts with a slash.
fn without_steps(path: &str) -> String {
    let mut kept = Vec::new();
    for part in path.split('/').skip(1) {
        match part {
            "." => {}
            ".." => drop(kept.pop()),
            _ => kept.push(part),
        }
    }
    kept.extend((path.ends_with("/.") || path.ends_with("/..")).then_some(""));
    format!("/{}", kept.join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_lies_below_the_upstream_leads_back_to_the_broker() {
        let upstream = Upstream::parse("https://a.test/v1").unwrap();
        for (reference, meant) in [
            ("https://a.test/v1/x?y=/..#z", "BASE/x?y=/..#z"),
            ("HTTPS://A.test:443/v1", "BASE"),
            ("//a.test/v1/x", "BASE/x"),
            ("/v1//x/", "BASE//x/"),
            ("x", "BASE/b/x"),
            ("..", "BASE/"),
            ("?page=2", "?page=2"),
            ("/v10", "https://a.test/v10"),
            ("/v1/../other", "https://a.test/other"),
            ("../../../other", "https://a.test/other"),
            ("https://a.test", "https://a.test/"),
            ("http://a.test/v1/x", "http://a.test/v1/x"),
            ("https://a.test:444/v1/x", "https://a.test:444/v1/x"),
            ("https://a.test@b.test/v1/x", "https://a.test@b.test/v1/x"),
            ("//b.test/v1/x", "https://b.test/v1/x"),
            ("urn:a//b", "urn:a//b"),
        ] {
            assert_eq!(for_program(reference, "/v1/b/c?d/e", &upstream, "BASE"), meant, "{reference}");
        }
    }
}
