//! Varlink's framing: JSON objects, each ended by a zero byte.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub const INTERFACE: &str = "org.sxn.Control";
/// The interface in Varlink's own language, as `GetInterfaceDescription` gives it.
pub const DESCRIPTION: &str = include_str!("org.sxn.Control.varlink");
/// The interface that every Varlink service has.
pub const SERVICE: &str = "org.varlink.service";
pub const SERVICE_DESCRIPTION: &str = include_str!("org.varlink.service.varlink");

#[derive(Debug, Serialize, Deserialize)]
pub struct MethodCall {
    pub method: String,
    #[serde(default)]
    pub parameters: Value,
    #[serde(default)]
    pub more: bool,
    #[serde(default)]
    pub oneway: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reply {
    #[serde(default)]
    pub parameters: Value,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub continues: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    #[serde(rename = "org.sxn.Control.InvalidPolicy")]
    InvalidPolicy,
    #[serde(rename = "org.sxn.Control.NotFound")]
    NotFound,
    #[serde(rename = "org.sxn.Control.LimitReached")]
    LimitReached,
    #[serde(rename = "org.varlink.service.PermissionDenied")]
    PermissionDenied,
    #[serde(rename = "org.varlink.service.InvalidParameter")]
    InvalidParameter,
    #[serde(rename = "org.varlink.service.MethodNotFound")]
    MethodNotFound,
    #[serde(rename = "org.varlink.service.InterfaceNotFound")]
    InterfaceNotFound,
    #[serde(rename = "org.varlink.service.ExpectedMore")]
    ExpectedMore,
    #[serde(rename = "org.sxn.Control.Failed", other)]
    Failed,
}

/// An error reply. Its message is printable, and may have several lines.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: ErrorKind,
    pub message: String,
    /// The interface, method or parameter that one of Varlink's own errors is about.
    pub subject: String,
}

impl ErrorKind {
    pub fn because(self, message: impl ToString) -> Refusal {
        Refusal { kind: self, message: message.to_string(), subject: String::new() }
    }

    /// The field in which Varlink wants the error's subject.
    fn subject_field(self) -> Option<&'static str> {
        match self {
            Self::InterfaceNotFound => Some("interface"),
            Self::MethodNotFound => Some("method"),
            Self::InvalidParameter => Some("parameter"),
            _ => None,
        }
    }
}

impl Refusal {
    pub fn invalid_parameter(name: &str, message: impl ToString) -> Self {
        ErrorKind::InvalidParameter.because(message).about(name)
    }

    pub fn about(self, subject: &str) -> Self {
        Self { subject: subject.to_owned(), ..self }
    }
}

impl From<Refusal> for Reply {
    fn from(refusal: Refusal) -> Self {
        let mut parameters = json!({ "message": refusal.message });
        if let Some(field) = refusal.kind.subject_field() {
            parameters[field] = refusal.subject.into();
        }
        let error = json!(refusal.kind).as_str().map(str::to_owned);
        Self { parameters, continues: false, error }
    }
}

impl Reply {
    pub fn new(parameters: impl Serialize, continues: bool) -> Self {
        Self { parameters: json!(parameters), continues, error: None }
    }

    pub fn into_result(self) -> Result<Value, Refusal> {
        let Some(error) = self.error else { return Ok(self.parameters) };
        let kind = serde_json::from_value(json!(error)).unwrap_or(ErrorKind::Failed);
        Err(kind.because(self.parameters["message"].as_str().unwrap_or(&error)))
    }
}

pub fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = serde_json::to_vec(message).expect("messages are plain data");
    bytes.push(0);
    bytes
}
