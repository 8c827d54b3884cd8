//! The counts of passes and failures, and the file of failing cases.

use std::fmt;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use kvrope::conformance::{Case, MAX_FILE_BYTES, MAX_LINE_BYTES};

#[derive(Default)]
pub struct Tally {
    passed: usize,
    failed: usize,
    saved: usize,
    path: Option<PathBuf>,
    /// The first failing case creates it.
    file: Option<File>,
    bytes: u64,
}

impl Tally {
    pub fn saving_to(path: Option<PathBuf>) -> Self {
        Self { path, ..Self::default() }
    }

    pub fn all_passed(&self) -> bool {
        self.failed == 0
    }

    pub fn pass(&mut self) {
        self.passed += 1;
    }

    pub fn fail(&mut self, case: Option<&Case>) -> Result<(), String> {
        self.failed += 1;
        let Some((path, case)) = self.path.clone().zip(case) else { return Ok(()) };
        let mut save = || -> std::io::Result<()> {
            let line = case.to_line()?;
            let len = line.len() as u64;
            // What is saved must replay.
            if len > MAX_LINE_BYTES || self.bytes + len > MAX_FILE_BYTES {
                return Ok(());
            }
            let file = match &mut self.file {
                Some(file) => file,
                none => none.insert(File::create(&path)?),
            };
            (self.saved, self.bytes) = (self.saved + 1, self.bytes + len);
            file.write_all(line.as_bytes())
        };
        save().map_err(|error| format!("{}: {error}", path.display()))
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { passed, failed, saved, .. } = self;
        match &self.path {
            Some(path) if *failed > 0 => {
                writeln!(f, "Saved {saved} of {failed} failures to {}.", path.display())?;
            }
            None if *failed > 0 => writeln!(f, "For a bug report, add --save FILE.")?,
            _ => {}
        }
        write!(f, "{passed} passed, {failed} failed")
    }
}
