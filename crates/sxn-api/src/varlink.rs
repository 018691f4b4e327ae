//! Varlink's framing: JSON objects, each ended by a zero byte.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub const INTERFACE: &str = "org.sxn.Control";
/// The interface in Varlink's own language, as `GetInterfaceDescription` gives it.
pub const DESCRIPTION: &str = include_str!("org.sxn.Control.varlink");

#[derive(Debug, Serialize, Deserialize)]
pub struct Call {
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
}

impl ErrorKind {
    pub fn because(self, message: impl ToString) -> Refusal {
        Refusal { kind: self, message: message.to_string() }
    }
}

impl From<Refusal> for Reply {
    fn from(refusal: Refusal) -> Self {
        let error = json!(refusal.kind).as_str().map(str::to_owned);
        Self { parameters: json!({ "message": refusal.message }), continues: false, error }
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
