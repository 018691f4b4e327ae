//! Checks a call's rights and parameters.

use serde_json::{Value, json};
use serde_path_to_error::Segment;
use sxn_api::methods::{Method, Right};
use sxn_api::text::printable;
use sxn_api::varlink::{ErrorKind, Refusal};

/// A year. Longer changes belong in a file.
const LONGEST_OVERRIDE: u64 = 366 * 24 * 3600;
/// So much of a client's text is quoted back to it.
const QUOTED_CHARACTERS: usize = 400;

pub fn quoted(text: impl ToString) -> String {
    printable(text.to_string().chars().take(QUOTED_CHARACTERS).collect::<String>())
}

pub fn invalid(parameter: &str, cause: impl ToString) -> Refusal {
    Refusal::invalid_parameter(&quoted(parameter), quoted(cause))
}

/// In Varlink, a field that is null is one that is left out.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

pub fn parse<M: Method>(mut parameters: Value, right: Right) -> Result<M, Refusal> {
    if right < M::RIGHT {
        let who = if M::RIGHT == Right::Look { "root and the group sxn" } else { "root" };
        let message = format!("permission denied: this is for {who}");
        return Err(ErrorKind::PermissionDenied.because(message));
    }
    if parameters.is_null() {
        parameters = json!({});
    }
    if !parameters.is_object() {
        return Err(invalid("parameters", "the parameters are an object"));
    }
    drop_nulls(&mut parameters);
    serde_path_to_error::deserialize(parameters).map_err(|error| {
        let cause = error.inner().to_string();
        match error.path().iter().next() {
            Some(Segment::Map { key }) => invalid(key, &cause),
            // A missing one has no path. serde names it between backquotes.
            _ => invalid(cause.split('`').nth(1).unwrap_or_default(), &cause),
        }
    })
}

pub fn check_seconds(seconds: Option<u64>) -> Result<Option<u64>, Refusal> {
    if seconds.is_some_and(|seconds| !(1..=LONGEST_OVERRIDE).contains(&seconds)) {
        return Err(invalid("seconds", "an override lasts from a second to a year"));
    }
    Ok(seconds)
}

#[cfg(test)]
mod tests {
    use sxn_api::methods::{LoadPolicies, Reload, SetMode};

    use super::*;

    fn culprit<M: Method>(parameters: Value) -> String {
        let refusal = parse::<M>(parameters, Right::Change).err().unwrap();
        assert_eq!(refusal.kind, ErrorKind::InvalidParameter);
        refusal.subject
    }

    #[test]
    fn an_error_names_its_parameter() {
        assert_eq!(culprit::<SetMode>(json!({})), "mode");
        assert_eq!(culprit::<SetMode>(json!({ "mode": "loud" })), "mode");
        assert_eq!(culprit::<SetMode>(json!({ "mode": "audit", "seconds": -1 })), "seconds");
        assert_eq!(culprit::<SetMode>(json!({ "mode": "audit", "hours": 1 })), "hours");
        assert_eq!(culprit::<LoadPolicies>(json!({ "policies": [{ "name": 1 }] })), "policies");
        assert_eq!(culprit::<SetMode>(json!(["audit", 1])), "parameters");
    }

    #[test]
    fn null_is_the_same_as_left_out() {
        for parameters in [json!(null), json!({ "dry_run": null })] {
            assert!(!parse::<Reload>(parameters, Right::Change).unwrap().dry_run);
        }
    }

    #[test]
    fn rights_come_before_parameters() {
        let refusal = parse::<SetMode>(json!(7), Right::Look).unwrap_err();
        assert_eq!(refusal.kind, ErrorKind::PermissionDenied);
    }
}
