//! The reference for every operation with a stage. Values stay in f64 until they are encoded.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::accessor::Accessor;
use super::copy::batches;
use super::remedies::Plane;
use super::side::Side;
use crate::error::Result;
use crate::op::{Heads, Lane, Memory, Operand, Remedies, Rotation};

/// One pair's two elements, and what turns them.
#[derive(Clone, Copy)]
struct Turn {
    elements: [usize; 2],
    cos: f64,
    sin: f64,
}

struct Token {
    batch: u64,
    index: u64,
    position: i32,
    turns: Vec<Turn>,
    row: Option<u64>,
    /// Whether a shift leaves it where it is.
    is_still: bool,
}

pub(super) fn run(op: &Heads, memory: &Memory<'_, '_>, fault: &AtomicBool) -> Result<()> {
    let operand = |view: &Operand| Accessor::new(view, memory);
    let lanes = op.lanes.iter().filter(|lane| op.elements(lane) > 0);
    let lanes = lanes.map(|lane| LaneAccessors::new(lane, memory)).collect::<Result<Vec<_>>>()?;
    if lanes.is_empty() {
        return Ok(());
    }
    let positions = op.positions.as_ref().map(operand).transpose()?;
    let cos_sin = op.rotation.and_then(|rotation| rotation.cos_sin);
    let cos_sin = cos_sin.map(|cos_sin| operand(&cos_sin.table)).transpose()?;
    let rows = op.rows.as_ref().map(operand).transpose()?;
    let pairs = memory.table.map_or(&[][..], |table| &table.0.pairs);
    let sharers = op.lanes[0].src.tokens_an_index();
    let mut shifted = HashSet::new();
    for batch in 0..op.batches {
        for index in 0..op.tokens {
            let rows = rows.as_ref().filter(|rows| index / sharers < rows.view.shape[3]);
            let row = rows.and_then(|rows| rows.row([0, 0, batch, index / sharers]));
            let row = row.filter(|&row| Some(row) != op.reserved_slot);
            let at = positions.as_ref().map_or([0; 4], |positions| {
                let axes = positions.view.shape[1];
                [0, 1, 2, 3].map(|axis| positions.position([0, axis % axes, batch, index]))
            });
            let turns = op
                .rotation
                .as_ref()
                .map_or(Vec::new(), |rotation| turns(rotation, pairs, at, cos_sin.as_ref(), fault));
            // A slot that is listed again is not turned again.
            let is_still = op.shifts && (at[0] == 0 || row.is_some_and(|row| !shifted.insert(row)));
            let token = Token { batch, index, position: at[0], turns, row, is_still };
            for lane in &lanes {
                lane.run(&token, fault);
            }
        }
    }
    Ok(())
}

fn turns(
    rotation: &Rotation,
    pairs: &[(f64, u8)],
    positions: [i32; 4],
    cos_sin: Option<&Accessor<'_>>,
    fault: &AtomicBool,
) -> Vec<Turn> {
    let offset = rotation.pairing.offset as usize;
    let turn = |(pair, &(frequency, axis)): (usize, &(f64, u8))| {
        let position = positions[usize::from(axis)];
        let elements = if rotation.pairing.is_adjacent() {
            [offset + 2 * pair, offset + 2 * pair + 1]
        } else {
            [offset + pair, offset + pair + pairs.len()]
        };
        let Some((table, given)) = cos_sin.zip(rotation.cos_sin) else {
            let (sin, cos) = (f64::from(position) * frequency).sin_cos();
            return Turn { elements, cos: rotation.magnitude * cos, sin: rotation.magnitude * sin };
        };
        let row = i64::from(position).clamp(0, table.view.shape[2] as i64 - 1);
        fault.fetch_or(row != i64::from(position), Relaxed);
        let entry = |column| f64::from(table.values([0, 0, row as u64, column as u64], 1)[0]);
        let (cos, sin) = (entry(pair), entry(pair + pairs.len()));
        Turn { elements, cos, sin: if given.negates_sines { -sin } else { sin } }
    };
    pairs.iter().enumerate().map(turn).collect()
}

struct LaneAccessors<'a> {
    lane: &'a Lane,
    src: Side<'a>,
    weight: Option<Vec<f32>>,
    bias: Option<Vec<f32>>,
    outputs: Vec<Side<'a>>,
    plane: Option<Plane<'a>>,
}

impl<'a> LaneAccessors<'a> {
    fn new(lane: &'a Lane, memory: &Memory<'a, 'a>) -> Result<Self> {
        let values = |view: Operand| {
            Accessor::new(&view, memory).map(|all| all.values([0; 4], view.shape[3]))
        };
        Ok(Self {
            lane,
            src: Side::new(&lane.src, memory)?,
            weight: lane.weight.map(values).transpose()?,
            bias: lane.bias.map(values).transpose()?,
            outputs: lane.outputs().map(|view| Side::new(view, memory)).collect::<Result<_>>()?,
            plane: Plane::of(memory)?,
        })
    }

    fn run(&self, token: &Token, fault: &AtomicBool) {
        let (src, prefix) = (&self.lane.src, self.lane.prefix as usize);
        let own = |turn: &Turn| Turn { elements: turn.elements.map(|at| at + prefix), ..*turn };
        let turns = Vec::from_iter(token.turns.iter().filter(|_| self.lane.rotates).map(own));
        let locate =
            |side: &Side<'_>| side.codes.locate([token.batch, token.index], token.row, fault);
        let from = locate(&self.src);
        let outputs = Vec::from_iter(self.outputs.iter().filter_map(|to| Some((to, locate(to)?))));
        // The cache is the last output, if there is any but for a read's.
        let flags = self.lane.stage_flags();
        let slot = if flags.reads_copies || self.outputs.is_empty() {
            from
        } else {
            outputs.last().map(|last| last.1)
        };
        let copy = self.plane.as_ref().and_then(|plane| {
            Some((plane, plane.line(&self.lane.all_remedies()?.copies?, slot?, src.shape[3])?))
        });
        for head in (0..src.shape[2]).filter(|_| !token.is_still) {
            for (column, count) in batches(src.shape[3]) {
                let read = from.map(|[outer, inner]| {
                    let at = [outer, inner, head, column];
                    let stored = self.src.codes.read(at, count);
                    let values = match copy.filter(|_| flags.reads_copies) {
                        Some((plane, line)) => plane.read(line, head, count),
                        None => self.src.decode(at, &stored),
                    };
                    (self.stages(values, head, token.position, &turns), stored)
                });
                if let (Some((plane, line)), Some((values, _)), true) =
                    (copy, &read, flags.writes_copies)
                {
                    plane.write(line, head, values);
                }
                for &(output, [outer, inner]) in &outputs {
                    let (at, view) = ([outer, inner, head, column], &output.codes.view);
                    let Some((values, stored)) = &read else {
                        output.clear(at, count);
                        continue;
                    };
                    let mut bytes = output.encode(at, values.clone());
                    if self.lane.keeps_bits(view) {
                        bytes =
                            splice_pairs(stored, &bytes, &turns, view.dtype.block_bytes() as usize);
                    }
                    output.codes.write(at, &bytes);
                }
            }
        }
    }

    fn stages(&self, values: Vec<f32>, head: u64, position: i32, turns: &[Turn]) -> Vec<f32> {
        let mut x: Vec<f64> = values.into_iter().map(f64::from).collect();
        let Lane { src_hadamard, norm, style, position_scale, .. } = *self.lane;
        if let Some(n) = src_hadamard {
            hadamard(&mut x, n as usize);
        }
        self.balance(self.lane.src_remedies, head, true, &mut x);
        if let Some(eps) = norm.filter(|_| !style.after_rope) {
            self.normalise(&mut x, eps);
        }
        for &Turn { elements: [first, second], cos, sin } in turns {
            let (a, b) = (x[first], x[second]);
            (x[first], x[second]) = (a * cos - b * sin, a * sin + b * cos);
        }
        if let Some(eps) = norm.filter(|_| style.after_rope) {
            self.normalise(&mut x, eps);
        }
        if let Some(factor) = position_scale.map(|position_scale| position_scale.at(position)) {
            x.iter_mut().for_each(|x| *x *= factor);
        }
        self.balance(self.lane.remedies, head, false, &mut x);
        if let Some(n) = self.lane.hadamard {
            hadamard(&mut x, n as usize);
        }
        x.into_iter().map(|x| x as f32).collect()
    }

    fn balance(&self, remedies: Option<Remedies>, head: u64, undoes: bool, x: &mut [f64]) {
        if let Some((plane, address)) =
            self.plane.as_ref().zip(remedies.and_then(|own| own.balance))
        {
            plane.balance(address, head, undoes, x);
        }
    }

    fn normalise(&self, x: &mut [f64], eps: f32) {
        let (style, len) = (self.lane.style, x.len() as f64);
        if style.layer_norm {
            let mean = x.iter().sum::<f64>() / len;
            x.iter_mut().for_each(|x| *x -= mean);
        }
        let root = (x.iter().map(|x| x * x).sum::<f64>() / len + f64::from(eps)).sqrt();
        let offset = |weight: f32| style.weight_offset.map_or(weight, |offset| weight + offset);
        for (index, x) in x.iter_mut().enumerate() {
            *x *= self.weight.as_ref().map_or(1.0, |weight| offset(weight[index]).into()) / root;
            if let Some(bias) = &self.bias {
                *x += f64::from(bias[index]);
            }
        }
    }
}

/// `stored`, with only the rotated elements taken from `encoded`.
fn splice_pairs(stored: &[u8], encoded: &[u8], turns: &[Turn], size: usize) -> Vec<u8> {
    let mut bytes = stored.to_vec();
    for element in turns.iter().flat_map(|turn| turn.elements) {
        let range = element * size..(element + 1) * size;
        bytes[range.clone()].copy_from_slice(&encoded[range]);
    }
    bytes
}

pub(super) fn hadamard(x: &mut [f64], n: usize) {
    for distance in (0..n.ilog2()).map(|bit| 1 << bit) {
        for low in (0..x.len()).filter(|index| index & distance == 0) {
            let (a, b) = (x[low], x[low + distance]);
            (x[low], x[low + distance]) = (a + b, a - b);
        }
    }
    let root = (n as f64).sqrt();
    x.iter_mut().for_each(|x| *x /= root);
}
