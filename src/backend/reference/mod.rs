//! The reference: plain loops over the operation itself, with angles in f64.

mod accessor;
mod attention;
mod copy;
mod heads;
mod remedies;
mod side;

use std::sync::atomic::AtomicBool;

pub(crate) use accessor::gather;

use super::host::{Executor, HostBytes};
use crate::Backend;
use crate::error::Result;
use crate::op::{Call, Move, Op};

pub(crate) struct Reference;

impl Executor for Reference {
    fn backend(&self) -> Backend {
        Backend::Reference
    }

    fn name(&self) -> &'static str {
        "reference"
    }

    fn run(&self, call: &Call<'_, '_>, row_fault: &AtomicBool) -> Result<()> {
        let operand = |view| accessor::Accessor::new(view, &call.memory);
        match &call.op {
            Op::Cpy { src, dst } => copy::cpy(&operand(src)?, &operand(dst)?),
            Op::Set { base, src, dst, region } => {
                if let Some(base) = base {
                    copy::cpy(&operand(base)?, &operand(dst)?);
                }
                copy::cpy(&operand(src)?, &operand(region)?);
            }
            Op::SetRows { src, rows, dst } => {
                copy::set_rows(&operand(src)?, &operand(rows)?, &operand(dst)?, row_fault);
            }
            Op::Move(op @ Move { src, from, dst, to, scales, in_order, .. }) => {
                let scales = scales.as_ref().map(|[src, dst]| (src, dst));
                for (src, dst) in [(src, dst)].into_iter().chain(scales) {
                    let operands = [operand(src)?, operand(from)?, operand(dst)?, operand(to)?];
                    copy::move_rows(operands, *in_order, row_fault);
                }
                if let Some(pass) = op.renewing_pass() {
                    heads::run(&pass, &call.memory, row_fault)?;
                }
            }
            Op::Heads(op) => heads::run(op, &call.memory, row_fault)?,
            Op::Attention(op) => attention::run(op, &call.memory, row_fault)?,
        }
        Ok(())
    }

    fn read(&self, memory: &HostBytes<'_>, offset: u64, into: &mut [u8]) {
        memory.read(offset, into);
    }

    fn write(&self, memory: &HostBytes<'_>, offset: u64, bytes: &[u8]) {
        memory.write(offset, bytes);
    }
}
