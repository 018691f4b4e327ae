//! Takes two steps at once.

use std::panic::resume_unwind;
use std::thread;

use anyhow::Result;
use xshell::Shell;

/// Gives the result of `main`, once both have succeeded. `other` has a shell of its own.
pub fn beside<T, U: Send>(
    sh: &Shell,
    other: impl FnOnce(&Shell) -> Result<U> + Send,
    main: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let directory = sh.current_dir();
    thread::scope(|scope| {
        let thread = scope.spawn(|| {
            let sh = Shell::new()?;
            sh.change_dir(directory);
            other(&sh)
        });
        let result = main();
        let other = thread.join().unwrap_or_else(|panic| resume_unwind(panic));
        result.and_then(|result| other.map(|_| result))
    })
}
