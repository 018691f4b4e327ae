//! Each event as a log record, in OTLP's JSON.

use serde_json::{Value, json};
use sxn_api::event::Event;

pub fn request(events: &[Event]) -> Value {
    let of_one_host = |events: &[Event]| {
        let resource = json!({
            "service.name": "sxnd",
            "service.version": env!("CARGO_PKG_VERSION"),
            "host.name": events[0].host,
        });
        let records: Vec<_> = events.iter().map(record).collect();
        json!({
            "resource": { "attributes": attributes("", &resource) },
            "scopeLogs": [{ "scope": { "name": "sxn" }, "logRecords": records }],
        })
    };
    let hosts = events.chunk_by(|one, next| one.host == next.host);
    json!({ "resourceLogs": hosts.map(of_one_host).collect::<Vec<_>>() })
}

fn record(event: &Event) -> Value {
    let (number, word) = if event.is_alarming() { (13, "WARN") } else { (9, "INFO") };
    let mut fields = json!(event);
    ["time", "host", "message"].into_iter().for_each(|name| fields[name] = Value::Null);
    json!({
        "timeUnixNano": event.time.as_nanosecond().max(0).to_string(),
        "severityNumber": number,
        "severityText": word,
        "eventName": format!("sxn.{}.{}", event.kind, event.rule),
        "body": { "stringValue": event.sentence() },
        "attributes": attributes("sxn.", &fields),
    })
}

/// One for each field that has a value, named by its path.
fn attributes(prefix: &str, object: &Value) -> Vec<Value> {
    let flatten = |(name, value): (&String, &Value)| match value {
        Value::Null => Vec::new(),
        Value::Object(_) => attributes(&format!("{prefix}{name}."), value),
        _ => vec![json!({ "key": format!("{prefix}{name}"), "value": any_value(value) })],
    };
    object.as_object().into_iter().flatten().flat_map(flatten).collect()
}

fn any_value(value: &Value) -> Value {
    match value {
        Value::String(text) => json!({ "stringValue": text }),
        Value::Bool(truth) => json!({ "boolValue": truth }),
        Value::Number(number) if number.is_i64() => json!({ "intValue": number.to_string() }),
        Value::Array(items) => {
            json!({ "arrayValue": { "values": items.iter().map(any_value).collect::<Vec<_>>() } })
        }
        other => json!({ "stringValue": other.to_string() }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_become_flat_attributes() {
        let fields =
            json!({ "a": null, "call": { "address": u64::MAX, "arguments": ["1"], "number": 2 } });
        let expected = json!([
            { "key": "sxn.call.address", "value": { "stringValue": u64::MAX.to_string() } },
            { "key": "sxn.call.arguments", "value": { "arrayValue": { "values": [{ "stringValue": "1" }] } } },
            { "key": "sxn.call.number", "value": { "intValue": "2" } },
        ]);
        assert_eq!(json!(attributes("sxn.", &fields)), expected);
    }
}
