mod cache;
mod kernel;
mod setup;
fn main() -> anyhow::Result<()> {
    let sh = xshell::Shell::new()?;
    setup::all(&sh)?;
    kernel::Kernel::Override.image(&sh)?;
    Ok(())
}
