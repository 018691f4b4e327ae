//! The terminal, for as long as the view is live.

use std::io::{Write, stdout};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use crossterm::cursor::{Hide, MoveTo, Show};
use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::style::Print;
use crossterm::terminal::{
    self, Clear, ClearType, DisableLineWrap, EnableLineWrap, EnterAlternateScreen,
    LeaveAlternateScreen,
};
use crossterm::{execute, queue};
use signal_hook::consts::{SIGINT, SIGTERM};

/// How often it looks for a signal.
const GLANCE: Duration = Duration::from_millis(250);

pub struct Screen {
    is_signalled: Arc<AtomicBool>,
}

impl Screen {
    pub fn open() -> Result<Self> {
        let is_signalled = Arc::<AtomicBool>::default();
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, is_signalled.clone())?;
        }
        terminal::enable_raw_mode()?;
        let screen = Self { is_signalled };
        execute!(stdout(), EnterAlternateScreen, DisableLineWrap, Hide)?;
        Ok(screen)
    }

    /// Shows the lines for the screen's height during `span`. Gives false if the user has had
    /// enough.
    pub fn show(&self, span: Duration, lines: impl Fn(usize) -> Vec<String>) -> Result<bool> {
        let start = Instant::now();
        draw(&lines)?;
        while let Some(left) = span.checked_sub(start.elapsed()) {
            if self.is_signalled.load(Ordering::Relaxed) {
                return Ok(false);
            }
            match event::poll(left.min(GLANCE))?.then(event::read).transpose()? {
                Some(Event::Resize(..)) => draw(&lines)?,
                Some(Event::Key(key)) => match key.code {
                    KeyCode::Char('q' | 'Q') | KeyCode::Esc => return Ok(false),
                    KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => {
                        return Ok(false);
                    }
                    _ => {}
                },
                _ => {}
            }
        }
        Ok(true)
    }
}

fn draw(lines: &impl Fn(usize) -> Vec<String>) -> Result<()> {
    // A serial console has no size.
    let (width, height) =
        terminal::size().ok().filter(|(width, height)| width.min(height) != &0).unwrap_or((80, 24));
    let mut lines = lines(height.into()).into_iter();
    let mut bytes = Vec::new();
    let has_colour = anstream::AutoStream::choice(&stdout()) != anstream::ColorChoice::Never;
    for row in 0..height {
        queue!(bytes, MoveTo(0, row), Clear(ClearType::CurrentLine))?;
        let line = lines.next().unwrap_or_default();
        let plain = anstream::adapter::strip_str(&line).to_string();
        write!(bytes, "{}", if has_colour { &line } else { &plain })?;
        // The terminal would show the line's last character there.
        if plain.chars().count() > width.into() {
            queue!(bytes, MoveTo(width - 1, row), Print('…'))?;
        }
    }
    stdout().write_all(&bytes)?;
    Ok(stdout().flush()?)
}

impl Drop for Screen {
    fn drop(&mut self) {
        _ = execute!(stdout(), Show, EnableLineWrap, LeaveAlternateScreen);
        _ = terminal::disable_raw_mode();
    }
}
