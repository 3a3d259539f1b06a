//! The warnings of a process that runs one test.

use std::sync::{Arc, Mutex};

#[derive(Clone, Default)]
pub struct Warnings(Arc<Mutex<Vec<u8>>>);

impl Warnings {
    pub fn collect() -> Self {
        let warnings = Self::default();
        let writer = warnings.clone();
        let builder = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
        builder.with_writer(move || writer.clone()).init();
        warnings
    }

    /// How many lines have all of `parts`.
    pub fn count(&self, parts: &[&str]) -> usize {
        let text = String::from_utf8(self.0.lock().unwrap().clone()).unwrap();
        text.lines().filter(|line| parts.iter().all(|part| line.contains(part))).count()
    }
}

impl std::io::Write for Warnings {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        std::io::stderr().write_all(bytes)?;
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
