//! Carries out each call.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use sxn_api::methods::*;
use sxn_api::secrets::Secrets;
use sxn_api::text::printable;
use sxn_api::varlink::{
    DESCRIPTION, ErrorKind, INTERFACE, MethodCall, Refusal, Reply, SERVICE, SERVICE_DESCRIPTION,
};

use super::parameters::{self, check_seconds, invalid, quoted};
use super::{Connection, Server, history, record};
use crate::protections::secrets::commands::Subject;
use crate::protections::transactions::commits;

pub fn refusal(error: anyhow::Error) -> Reply {
    let failed = |error: anyhow::Error| ErrorKind::Failed.because(printable(format!("{error:#}")));
    error.downcast().unwrap_or_else(failed).into()
}

fn no_interface(name: &str) -> Refusal {
    ErrorKind::InterfaceNotFound.because(format!("sxnd serves {INTERFACE}")).about(&quoted(name))
}

fn no_method(call: &MethodCall) -> Refusal {
    ErrorKind::MethodNotFound.because("sxnd has no such method").about(&quoted(&call.method))
}

pub async fn answer(call: MethodCall, connection: &mut Connection, server: &Server) -> Result<()> {
    let is_oneway = call.oneway;
    let method = call.method.clone();
    let outcome = match method.rsplit_once('.').unwrap_or_default() {
        (SERVICE, name) => describe(name, &call),
        (INTERFACE, name) => carry_out(name, call, connection, server).await,
        (interface, _) => Err(no_interface(interface).into()),
    };
    let reply = outcome.map_or_else(refusal, |parameters| Reply::new(parameters, false));
    let sent = if is_oneway { Ok(()) } else { connection.send(&reply).await };
    if method.ends_with(Unload::NAME) && server.daemon.is_unloaded() {
        server.daemon.ask_to_stop();
    }
    sent
}

/// The methods that every Varlink service has.
fn describe(name: &str, call: &MethodCall) -> Result<Value> {
    match name {
        "GetInfo" => Ok(json!({
            "vendor": "sxn",
            "product": "sxnd",
            "version": env!("CARGO_PKG_VERSION"),
            "url": "",
            "interfaces": [SERVICE, INTERFACE],
        })),
        "GetInterfaceDescription" => match call.parameters["interface"].as_str() {
            Some(INTERFACE) => Ok(json!({ "description": DESCRIPTION })),
            Some(SERVICE) => Ok(json!({ "description": SERVICE_DESCRIPTION })),
            Some(other) => bail!(no_interface(other)),
            None => bail!(invalid("interface", "give the name of an interface")),
        },
        _ => bail!(no_method(call)),
    }
}

async fn carry_out(
    name: &str,
    call: MethodCall,
    connection: &mut Connection,
    server: &Server,
) -> Result<Value> {
    let daemon = &server.daemon;
    let peer = connection.peer;
    ensure!(!daemon.is_unloaded(), "sxnd is stopping");
    if [GetEvents::NAME, Record::NAME].contains(&name) && (!call.more || call.oneway) {
        bail!(ErrorKind::ExpectedMore.because(format!("{name} needs \"more\"")));
    }
    // Root's answers take in all that happened before the call. Others cannot cause that work.
    let is_hurried = [BeginTransaction::NAME, ReportRefusal::NAME, SetMode::NAME].contains(&name);
    if peer.right == Right::Change && !is_hurried {
        daemon.catch_up().await;
    }
    macro_rules! methods {
        ($($method:ident($request:pat) => $body:expr,)+) => {
            match name {
                $($method::NAME => {
                    let $request: $method = parameters::parse(call.parameters, peer.right)?;
                    let reply: <$method as Method>::Reply = $body;
                    Ok(json!(reply))
                })+
                _ => bail!(no_method(&call)),
            }
        };
    }
    methods! {
        GetStatus(_) => daemon.status().await?,
        GetEvents(request) => history::stream(request, connection, daemon).await?,
        GetEvent(request) => OneEvent { event: history::one(&request.id, peer, daemon)? },
        SetMode(request) => daemon.set_mode(request.mode, check_seconds(request.seconds)?).await?,
        ListPolicies(_) => Policies { policies: daemon.desired().policies.list() },
        GetPolicy(request) => daemon.policy_text(request.name)?,
        LoadPolicies(request) => {
            daemon.load_policies(request.policies, check_seconds(request.seconds)?).await?
        },
        Reload(request) => {
            if request.dry_run { daemon.preview_reload().await? } else { daemon.reload().await? }
        },
        RemovePolicy(request) => daemon.remove_policy(request.name).await?,
        SetPolicyMode(request) => {
            let seconds = check_seconds(request.seconds)?;
            daemon.set_policy_mode(request.name, request.mode, seconds).await?
        },
        Record(request) => record::stream(request, connection, server).await?,
        BeginTransaction(request) => {
            OneTransaction { transaction: daemon.begin_transaction(request, peer).await? }
        },
        ListTransactions(_) => Transactions { transactions: daemon.list_transactions(peer)? },
        ListCommits(_) => commits::list_commits(daemon.options(), peer.uid).await?,
        GetCommit(request) => commits::get_commit(daemon.options(), request, peer.uid).await?,
        ForgetCommit(request) => {
            commits::forget_commit(daemon.options(), request.id, peer.uid).await?
        },
        ReportRefusal(request) => {
            daemon.report_refusal(request, peer)?;
            Changes::default()
        },
        AddSecrets(request) => daemon.add_secrets(&request.paths, request.policy.as_deref()).await?,
        RemoveSecrets(request) => daemon.remove_secrets(&request.paths).await?,
        ListSecrets(_) => Secrets { secrets: daemon.list_secrets(peer.uid).await? },
        FindScrubber(request) => daemon.find_scrubber(&request.path).await?,
        ExplainSecret(request) => {
            daemon.explain_secret(Subject::new(request.path, request.pid)?, peer.uid).await?
        },
        ClearSecret(request) => {
            daemon.clear_secret(Subject::new(request.path, request.pid)?, peer.uid).await?
        },
        ClearTrees(request) => daemon.clear_trees(&request.paths, peer.uid).await?,
        Unload(_) => daemon.unload().await?,
    }
}
