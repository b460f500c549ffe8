//! Reads a JSON readiness reply: which dependencies fail, and how loaded the backend is.
//!
//! One walk covers Spring's actuator, ASP.NET, MicroProfile, Dropwizard, health+json and flat
//! objects, because all of them put a status under, or beside, a dependency's name.

use std::collections::BTreeSet;

use serde_json::Value;

const STATUS_KEYS: [&str; 6] = ["status", "state", "healthy", "ok", "ready", "success"];
const FAILING: [&str; 11] = [
    "critical",
    "disconnected",
    "down",
    "error",
    "fail",
    "failed",
    "failing",
    "out_of_service",
    "timeout",
    "unavailable",
    "unhealthy",
];
const MAX_NAMES: usize = 3;

pub struct Readiness(Value);

impl Readiness {
    /// A body that is not JSON says nothing.
    pub fn parse(body: &[u8]) -> Self {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        Self(serde_json::from_slice(body).unwrap_or_default())
    }

    /// For example "db is down".
    pub fn failing(&self) -> Option<String> {
        // A bare `false` may as well be a flag, so it counts only if nothing else explains.
        let names = [false, true]
            .into_iter()
            .map(|bare_false| failing(None, &self.0, bare_false))
            .find(|names| !names.is_empty())?;
        let list = names.iter().copied().take(MAX_NAMES).collect::<Vec<_>>().join(", ");
        Some(match names.len() {
            1 => format!("{list} is down"),
            ..=MAX_NAMES => format!("{list} are down"),
            count => format!("{list} and {} more are down", count - MAX_NAMES),
        })
    }

    /// `field` is a key, or a path of keys joined by dots.
    pub fn load(&self, field: &str) -> Option<f64> {
        let nested = || field.split('.').try_fold(&self.0, |value, key| value.get(key));
        let value = self.0.get(field).or_else(nested)?;
        let load = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())?;
        (load.is_finite() && load >= 0.0).then_some(load)
    }
}

/// The innermost failing names in `value`, which is itself called `name`.
fn failing<'a>(name: Option<&'a str>, value: &'a Value, bare_false: bool) -> BTreeSet<&'a str> {
    match value {
        Value::Array(items) => items
            .iter()
            .filter(|item| item.is_object())
            .flat_map(|item| failing(name, item, bare_false))
            .collect(),
        Value::Object(fields) => {
            let own_name = value.get("name").and_then(Value::as_str);
            let status = fields.iter().find(|(key, field)| is_status(key, field)).map(|(_, s)| s);
            let is_dependency = name.is_some() && status.is_some();
            if is_dependency && !status.is_some_and(is_failing) {
                return BTreeSet::new();
            }
            // A dependency's plain fields are details about it, not further dependencies.
            let mut names: BTreeSet<_> = fields
                .iter()
                .filter(|(key, field)| !is_status(key, field))
                .filter(|(_, field)| !is_dependency || field.is_object() || field.is_array())
                .flat_map(|(key, field)| failing(Some(key), field, bare_false && !is_dependency))
                .collect();
            if names.is_empty() && is_dependency {
                names.extend(own_name.or(name));
            }
            names
        }
        _ => name
            .filter(|_| is_failing(value) && (bare_false || !value.is_boolean()))
            .into_iter()
            .collect(),
    }
}

fn is_status(key: &str, value: &Value) -> bool {
    (value.is_string() || value.is_boolean())
        && STATUS_KEYS.iter().any(|status| key.eq_ignore_ascii_case(status))
}

fn is_failing(status: &Value) -> bool {
    match status {
        Value::Bool(fine) => !fine,
        Value::String(text) => {
            let word = text.split(':').next().unwrap_or_default().trim();
            FAILING.iter().any(|failing| word.eq_ignore_ascii_case(failing))
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn common_shapes_name_the_failing_dependency() {
        for body in [
            r#"{"status":"DOWN","components":{"db":{"status":"DOWN","details":{"error":"refused",
                "readOnly":false}},"diskSpace":{"status":"UP","details":{"exists":false}}}}"#,
            r#"{"status":"DOWN","components":{"stores":{"status":"DOWN","components":
                {"db":{"status":"DOWN"},"cache":{"status":"UP"}}}}}"#,
            r#"{"Status":"Unhealthy","Entries":{"db":{"Status":"Unhealthy","Tags":["critical"]},
                "queue":{"Status":"Degraded"}}}"#,
            r#"{"status":"DOWN","checks":[{"name":"db","status":"DOWN"},{"name":"a","status":"UP"}]}"#,
            r#"{"status":"fail","checks":{"db":[{"status":"fail"}],"cpu:use":[{"status":"warn"}]}}"#,
            r#"{"status":"error","error":{"db":{"status":"down"}},"details":{"db":{"status":"down"}}}"#,
            r#"{"db":{"healthy":false,"message":"down"},"deadlocks":{"healthy":true}}"#,
            r#"{"status":"down","db":"error: no route","cache":"ok","draining":false}"#,
            "\u{feff}{\"ready\":false,\"checks\":{\"db\":false,\"cache\":true}}",
        ] {
            let failing = Readiness::parse(body.as_bytes()).failing();
            assert_eq!(failing.as_deref(), Some("db is down"), "{body}");
        }
    }

    #[test]
    fn a_reply_that_names_nothing_gives_nothing() {
        for body in [r#"{"status":"DOWN"}"#, r#""down""#, "<h1>down</h1>", "", &"[".repeat(60_000)]
        {
            assert_eq!(Readiness::parse(body.as_bytes()).failing(), None);
        }
    }

    #[test]
    fn many_names_are_counted() {
        let body = br#"{"a":"down","b":"down","c":"down","d":"down","e":"down"}"#;
        assert_eq!(Readiness::parse(body).failing().unwrap(), "a, b, c and 2 more are down");
    }

    #[test]
    fn load_is_a_number_that_is_not_negative() {
        let reply = Readiness::parse(br#"{"a":1.5,"b":{"c":"7"},"d.e":2,"f":-1,"g":"inf","h":[]}"#);
        let loads = ["a", "b.c", "d.e", "f", "g", "h", "i"].map(|field| reply.load(field));
        assert_eq!(loads, [Some(1.5), Some(7.0), Some(2.0), None, None, None, None]);
    }
}
