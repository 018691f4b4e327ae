use anyhow::{Result, bail};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::json;
use sxn_api::client;
use sxn_api::methods::{Changes, Mode, Override, SetMode};
use sxn_host::clock;
use sxn_host::control::Control;
use sxn_policy::compile::kernel_mode;

use super::status;
use crate::context::{Context, Exit, require_root};
use crate::{output, time};

#[derive(clap::Args)]
pub struct Arguments {
    /// In audit mode nothing is refused. The lasting mode is set in sxnd.toml
    #[arg(value_parser = parser(), ignore_case = true)]
    mode: Option<Mode>,
    /// End the override after this long, and not at reboot
    #[arg(long = "for", value_name = "DURATION", value_parser = time::seconds, requires = "mode")]
    seconds: Option<u64>,
}

pub fn parser() -> impl TypedValueParser<Value = Mode> {
    let mode =
        |word: String| if word.eq_ignore_ascii_case("audit") { Mode::Audit } else { Mode::Enforce };
    PossibleValuesParser::new(["audit", "enforce"]).map(mode)
}

pub fn run(Arguments { mode, seconds }: Arguments, context: &Context) -> Result<Exit> {
    let Some(mode) = mode else { return show(context) };
    if let Some(changes) = context.try_call(&SetMode { mode, seconds })? {
        return context.show(&changes);
    }
    require_root()?;
    let Some(control) = Control::open()? else {
        let absence = client::Error::NotRunning(context.run_dir.join(sxn_api::SOCKET));
        return Err(anyhow::Error::from(absence).context("sxn is not loaded, so it has no mode"));
    };
    control.override_mode(kernel_mode(mode), seconds)?;
    let until = seconds.map(|seconds| clock::timestamp(clock::deadline(Some(seconds))));
    let changes = vec![format!("sxn is in {} mode {}", mode.word(), time::until(until))];
    let warnings = vec!["sxnd does not answer, so the mode was set in the kernel directly".into()];
    context.show(&Changes { changes, warnings })
}

fn show(context: &Context) -> Result<Exit> {
    let status = status::gather(context)?;
    if status.mode == "unknown" {
        bail!(client::Error::NotRunning(context.run_dir.join(sxn_api::SOCKET)));
    }
    let overridden = status
        .overrides
        .iter()
        .find(|one| one.description == Override::of_mode(&status.mode, None).description);
    if context.json {
        let until = overridden.and_then(|one| one.until);
        output::json(
            &json!({ "mode": status.mode, "override": overridden.is_some(), "until": until }),
        )?;
    } else {
        say!("{}", status.mode);
        overridden
            .inspect(|one| output::complain(output::FAINT, "override", &time::until(one.until)));
    }
    Ok(Exit::Success)
}
