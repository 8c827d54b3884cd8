//! Values that were made from a string, of which only the latest are kept.

use std::collections::BTreeMap;
use std::mem::take;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::PyResult;

const GENERATION: usize = 128;

pub struct Memo<V>(Mutex<Generations<V>>);

/// A value that is asked for joins the young, so one that stays old is out of use.
struct Generations<V> {
    young: BTreeMap<String, V>,
    old: BTreeMap<String, V>,
}

impl<V: Clone> Memo<V> {
    pub const fn new() -> Self {
        Self(Mutex::new(Generations { young: BTreeMap::new(), old: BTreeMap::new() }))
    }

    fn lock(&self) -> MutexGuard<'_, Generations<V>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the value, and drops those that are out of use.
    pub fn get(&self, key: &str, make: impl FnOnce() -> PyResult<V>) -> PyResult<V> {
        self.get_and_drop_if(key, make, || Ok(true))
    }

    /// `make` and `may_drop` run with no lock held, so they may call Python.
    pub fn get_and_drop_if(
        &self,
        key: &str,
        make: impl FnOnce() -> PyResult<V>,
        may_drop: impl FnOnce() -> PyResult<bool>,
    ) -> PyResult<V> {
        if let Some(value) = self.lock().young.get(key) {
            return Ok(value.clone());
        }
        let known = self.lock().old.get(key).cloned();
        let value = known.map_or_else(make, Ok)?;
        let is_full = self.lock().young.len() >= GENERATION;
        if is_full && may_drop()? {
            let Generations { young, old } = &mut *self.lock();
            *old = take(young);
        }
        Ok(self.lock().young.entry(key.into()).or_insert(value).clone())
    }
}
