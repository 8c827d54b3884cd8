//! Check: the cases of `kvrope check`, one a call.

use std::borrow::Cow;

use kvrope::Device;
use kvrope::conformance::{self, Case, Recipe};
use wasm_bindgen::prelude::*;

use crate::{Engine, Result, require_alive};

/// The default of `kvrope check`, so that a failure here can be looked for there.
const SEED: u64 = 0;

enum Check {
    Generated(Recipe),
    Stored(Box<Case>),
}

#[wasm_bindgen]
pub struct Checks {
    device: Device,
    list: Vec<Check>,
}

#[wasm_bindgen]
impl Checks {
    pub fn generated(engine: &Engine) -> Result<Self> {
        let list = conformance::suite(SEED).into_iter().map(Check::Generated).collect();
        Ok(Self { device: engine.gpu()?.clone(), list })
    }

    #[wasm_bindgen(js_name = fromFile)]
    pub fn from_file(engine: &Engine, text: &str) -> Result<Self> {
        let cases = conformance::read_cases(text.as_bytes()).map_err(|error| match error.line {
            1 => JsError::new(&format!("it isn't a case file, with a case on each line ({error})")),
            _ => error.into(),
        })?;
        if cases.is_empty() {
            return Err(JsError::new("the file holds no case"));
        }
        let list = cases.into_iter().map(|case| Check::Stored(Box::new(case))).collect();
        Ok(Self { device: engine.gpu()?.clone(), list })
    }

    /// Keeps the cases of `kvrope check --subset`.
    #[wasm_bindgen(js_name = keepSubset)]
    pub fn keep_subset(&mut self) {
        conformance::keep_subset(&mut self.list, &self.device, |check| match check {
            Check::Generated(recipe) => Some(Cow::Owned(recipe.draft())),
            Check::Stored(case) => Some(Cow::Borrowed(case)),
        });
    }

    pub fn names(&self) -> Vec<String> {
        let name = |check: &Check| match check {
            Check::Generated(recipe) => recipe.name().to_owned(),
            Check::Stored(case) => case.name.clone(),
        };
        self.list.iter().map(name).collect()
    }

    /// Runs one case, and says why it failed if it did. Only a lost device is an error.
    pub async fn failure(&self, index: usize) -> Result<Option<String>> {
        let verdict = match &self.list[index] {
            Check::Generated(recipe) => recipe.check(&self.device).await,
            Check::Stored(case) => case.check(&self.device).await,
        };
        let Err(failure) = verdict else { return Ok(None) };
        require_alive(&self.device).await?;
        Ok(Some(failure.to_string()))
    }
}
