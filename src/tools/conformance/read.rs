//! The reader of case files.

use std::io::{BufRead, Read};

use super::coding::{DYNAMIC, STATIC};
use super::{Case, OpName};

/// The longest line that is read.
pub const MAX_LINE_BYTES: u64 = 128 << 20;
/// The longest file that is read.
pub const MAX_FILE_BYTES: u64 = 1 << 30;

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// Why a case file can't be read.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct ReadError {
    pub line: usize,
    pub problem: String,
}

/// Reads JSON Lines. Byte order marks, carriage returns and blank lines are passed over.
pub fn read_cases(mut file: impl BufRead) -> Result<Vec<Case>, ReadError> {
    let (mut cases, mut text, mut total) = (Vec::new(), Vec::new(), 0);
    for line in 1.. {
        let error = |problem| ReadError { line, problem };
        text.clear();
        let read = file.by_ref().take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut text);
        let len = read.map_err(|cause| error(cause.to_string()))? as u64;
        total += len;
        for (what, len, limit) in [("line", len, MAX_LINE_BYTES), ("file", total, MAX_FILE_BYTES)] {
            if len > limit {
                return Err(error(format!("the {what} is past the limit of {} MiB", limit >> 20)));
            }
        }
        if len == 0 {
            break;
        }
        let json = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&text).trim_ascii_end();
        if !json.is_empty() {
            cases.extend(parse(json).map_err(error)?);
        }
    }
    Ok(cases)
}

/// A line holds several cases where files with no last line feed were joined, or lines end in CR.
fn parse(json: &[u8]) -> Result<Vec<Case>, String> {
    if json.contains(&0) || str::from_utf8(json).is_err() {
        return Err("this is not UTF-8 text; save the file as UTF-8".into());
    }
    if !json.trim_ascii_start().starts_with(b"{") {
        return Err("expected a JSON object: a case file has one whole case a line".into());
    }
    let cases = serde_json::Deserializer::from_slice(json).into_iter();
    let cases: Vec<Case> = cases.collect::<Result<_, _>>().map_err(|error| {
        let message = error.to_string().replace(" at line 1 column ", " at column ");
        if error.is_eof() { message + ": a case file has one whole case a line" } else { message }
    })?;
    cases.iter().try_for_each(Case::check_form)?;
    Ok(cases)
}

type Names = &'static [&'static str];

/// The tensors that `op` needs, and groups of optional ones that come together.
fn operands(op: OpName) -> (Names, &'static [Names]) {
    const ROTATING: &[Names] = &[&["src_norm"], &["src_norm_bias"], &["cos_sin"]];
    match op {
        OpName::Cpy => (&["src", "dst"], &[]),
        OpName::Set => (&["src", "dst"], &[&["base"]]),
        OpName::SetRows => (&["src", "rows", "dst"], &[]),
        OpName::Rope => (&["src", "positions", "dst"], ROTATING),
        OpName::RopeSetRows => (&["src", "positions", "rows", "dst"], ROTATING),
        OpName::AppendKv => (
            &["k"],
            &[
                &["k_cache", "rows"],
                &["q", "q_out"],
                &["v", "v_cache"],
                &["q_copy"],
                &["k_out"],
                &["positions"],
                &["cos_sin"],
                &["q_norm"],
                &["k_norm"],
                &["v_norm"],
                &["q_norm_bias"],
                &["k_norm_bias"],
                &["v_norm_bias"],
            ],
        ),
        OpName::Shift => (&["cache", "deltas"], &[&["rows"]]),
        OpName::ReadKv => {
            (&["k_cache", "k_out"], &[&["rows"], &["pages"], &["v_cache", "v_out"], &["deltas"]])
        }
        OpName::MoveKv => (&["src", "dst"], &[&["from", "to"], &["from_pages", "to_pages"]]),
        OpName::Attend => (
            &["q", "k_cache", "v_cache", "out"],
            &[&["pages"], &["rows"], &["lengths"], &["starts"], &["mask"], &["sinks"], &["lse"]],
        ),
    }
}

/// Two optional tensors of which `op` needs exactly one.
fn alternatives(op: OpName) -> Option<[&'static str; 2]> {
    match op {
        OpName::ReadKv => Some(["rows", "pages"]),
        OpName::MoveKv => Some(["from", "from_pages"]),
        _ => None,
    }
}

/// The lanes of `op` that can have a norm, and those that can have a Hadamard.
fn lanes(op: OpName) -> [Names; 2] {
    match op {
        OpName::Set | OpName::SetRows | OpName::MoveKv => [&[], &[]],
        OpName::Cpy => [&[], &["src"]],
        OpName::Rope | OpName::RopeSetRows => [&["src"]; 2],
        OpName::AppendKv => [&["q", "k", "v"]; 2],
        OpName::Shift => [&[], &["cache"]],
        OpName::ReadKv | OpName::Attend => [&[], &["k", "v"]],
    }
}

fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem()) }
}

impl Case {
    /// Checks that the case describes a call, which the library may still refuse.
    pub(super) fn check_form(&self) -> Result<(), String> {
        self.check_tensors()?;
        self.check_parameters()?;
        self.check_expectation()
    }

    fn check_tensors(&self) -> Result<(), String> {
        let (op, (required, optional)) = (self.op, operands(self.op));
        let has = |name: &&str| self.tensors.contains_key(*name);
        let started = optional.iter().copied().filter(|group| group.iter().any(has));
        let wanted: Vec<_> = started.chain([required]).flatten().copied().collect();
        for name in &wanted {
            require(has(name), || format!("{op} needs the tensor `{name}`"))?;
        }
        if let Some([a, b]) = alternatives(op) {
            require(has(&a) != has(&b), || format!("{op} needs either `{a}` or `{b}`"))?;
        }
        for (name, tensor) in &self.tensors {
            let owner = [STATIC, DYNAMIC].iter().find_map(|suffix| name.strip_suffix(suffix));
            require(wanted.contains(&owner.unwrap_or(name)), || {
                format!("{op} takes no tensor `{name}`")
            })?;
            require(
                !has(&&*format!("{name}{STATIC}")) || !has(&&*format!("{name}{DYNAMIC}")),
                || format!("`{name}` has both static and dynamic scales"),
            )?;
            require(self.buffers.contains_key(&tensor.buffer), || {
                format!("`{name}` views `{}`, which is not in `buffers`", tensor.buffer)
            })?;
        }
        Ok(())
    }

    fn check_parameters(&self) -> Result<(), String> {
        let (op, [normed, transformed]) = (self.op, lanes(self.op));
        for lane in self.norm_eps.keys() {
            require(normed.contains(&&**lane), || format!("{op} has no norm on `{lane}`"))?;
        }
        for (lane, stages) in &self.stages {
            require(normed.contains(&&**lane), || format!("{op} has no `stages` on `{lane}`"))?;
            require(stages.layer_norm.is_none() || self.norm_eps.contains_key(lane), || {
                format!("the `layer_norm` of `{lane}` needs its `norm_eps`")
            })?;
        }
        let is_for_a_layer =
            self.query_prefix.is_some() || self.allow_fewer_rows || self.reserved_slot.is_some();
        require(op == OpName::AppendKv || !is_for_a_layer, || {
            "`query_prefix`, `allow_fewer_rows` and `reserved_slot` go only with append_kv".into()
        })?;
        for lane in self.hadamard.keys() {
            require(transformed.contains(&&**lane), || {
                format!("{op} has no Hadamard on `{lane}`")
            })?;
        }
        require(self.attention.is_none() || op == OpName::Attend, || {
            "`attention` goes only with attend".into()
        })?;
        require(self.region.is_some() == (op == OpName::Set), || {
            "`region` goes with set, and only with set".into()
        })?;
        let rotates = ["positions", "deltas"].iter().any(|name| self.tensors.contains_key(*name));
        let can_do_without = op == OpName::AppendKv && !self.stages.is_empty();
        require(self.rope.is_some() == rotates || rotates && can_do_without, || {
            "`rope` goes with `positions` or `deltas`, and only with them".into()
        })?;
        require(self.rope.as_ref().is_none_or(|rope| rope.is_complete()), || {
            "`rope` needs `mode`, `dims` and either `base` or `frequencies`; or else only `config` \
             and an optional `seq_len`"
                .into()
        })
    }

    fn check_expectation(&self) -> Result<(), String> {
        let expect = &self.expect;
        let refusal = super::Expect { refused: expect.refused.clone(), ..Default::default() };
        require(expect.refused.is_none() || *expect == refusal, || {
            "`refused` goes alone in `expect`".into()
        })?;
        for (name, after) in &expect.buffers {
            let before = self.buffers.get(name).map(|bytes| bytes.0.len());
            require(before == Some(after.0.len()), || {
                format!("the expected buffer `{name}` has none of its length in `buffers`")
            })?;
        }
        let output = |name: &str| {
            let found = self.outputs().find(|(output, _)| *output == name);
            found.ok_or_else(|| format!("`{name}` has a tolerance, but is not an output"))
        };
        for (name, &bound) in &expect.tolerance {
            output(name)?;
            require(bound >= 0.0 && !expect.element_tolerance.contains_key(name), || {
                format!("`{name}` needs one tolerance, which is not negative")
            })?;
        }
        for (name, bounds) in &expect.element_tolerance {
            let bytes =
                output(name)?.1.shape.iter().fold(4, |n: u64, &size| n.saturating_mul(size));
            require(bytes == bounds.0.len() as u64, || {
                format!("the `element_tolerance` of `{name}` needs one f32 an element")
            })?;
        }
        Ok(())
    }
}
