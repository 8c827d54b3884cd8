//! Sizes the grid of the heads and the strided family, and fills in their arguments.

use super::heads::{SWEEP, coding};
use super::launch::{
    Args, CosSinArgs, Extras, HeadsArgs, Indices, LaneArgs, LaneExtras, LaneSpec, OperandArgs,
    RemedyArgs, Rows, STRIDED_THREADS, ScalesArgs,
};
use super::{Kernel, Launch, Target, below_limit};
use crate::error::Result;
use crate::op::{Copies, CosSin, Heads, Lane, Operand, PositionScale, Remedies};
use crate::plan::Divisor;

/// Enough that every lane fills whole groups, and few enough that all lanes run side by side.
const TILE_TOKENS: u64 = 128;

/// How a lane's tokens map to threads.
#[derive(Clone, Copy, Default)]
struct Teams {
    a_token: u64,
    size: u64,
    pieces: u64,
    /// Threads of a group that have work.
    busy_threads: u64,
}

impl Teams {
    fn tuned(lane: &Lane, spec: &LaneSpec) -> Self {
        Self {
            a_token: lane.src.shape[2].div_ceil((spec.chunks / spec.parts).into()),
            size: (spec.head_size / spec.width / spec.parts).into(),
            pieces: 1,
            busy_threads: spec.busy_threads.into(),
        }
    }

    fn strided(lane: &Lane, spec: &LaneSpec) -> Self {
        let [.., heads, head_size] = lane.src.shape;
        let pieces = head_size.div_ceil(SWEEP * u64::from(spec.chunks));
        let (size, threads) = (head_size.clamp(1, SWEEP).div_ceil(8), u64::from(STRIDED_THREADS));
        Self { a_token: heads * pieces, size, pieces, busy_threads: threads - threads % size }
    }

    fn threads_a_token(&self) -> u64 {
        self.a_token.saturating_mul(self.size)
    }
}

/// `kernel` is a variant of the heads or the strided family that fits `op`.
pub(super) fn launch(op: &Heads, kernel: Kernel, target: &Target) -> Result<Launch> {
    let teams: [Teams; 3] = std::array::from_fn(|index| match (op.lanes.get(index), &kernel) {
        (Some(lane), Kernel::Heads(spec)) => Teams::tuned(lane, &spec.lanes[index]),
        (Some(lane), Kernel::Strided(spec)) => Teams::strided(lane, &spec.lanes[index]),
        _ => Teams::default(),
    });
    // Half the limit, since the last group of a tile counts on past its end.
    let widest = teams.iter().map(Teams::threads_a_token).max().unwrap_or(0);
    below_limit("twice the number of threads for one token", widest.saturating_mul(2))?;
    let tokens = op.batches * op.tokens;
    below_limit("twice the number of tokens", tokens.saturating_mul(2))?;
    let tile_tokens =
        if widest * TILE_TOKENS < Divisor::LIMIT / 2 { tokens.min(TILE_TOKENS) } else { 1 };

    let mut args = HeadsArgs {
        rows: op.rows.as_ref().map_or_else(Indices::default, indices),
        fault: target.fault,
        batch_tokens: Divisor::new(op.tokens),
        sharers: Divisor::new(op.lanes[0].src.tokens_an_index()),
        tile_tokens: Divisor::new(tile_tokens),
        tokens: tokens as u32,
        ..HeadsArgs::default()
    };
    if let Some(positions) = &op.positions {
        args.positions = indices(positions);
        let offset = |axis| if axis < positions.shape[1] { axis * positions.strides[1] } else { 0 };
        args.axis_offsets = [1, 2, 3].map(offset);
    }
    if let Some(rotation) = &op.rotation {
        (args.steps, args.magnitude) = (rotation.steps, rotation.magnitude as f32);
        (args.pairs, args.adjacent) =
            (rotation.pairing.pairs, rotation.pairing.is_adjacent().into());
    }
    if matches!(&kernel, Kernel::Heads(spec) | Kernel::Strided(spec) if spec.has_extras()) {
        fill_extras(&mut args.extras, op)?;
    }
    let mut tile_groups = 0;
    for ((own, lane), teams) in args.lanes.iter_mut().zip(&op.lanes).zip(&teams) {
        fill_lane(own, lane, teams)?;
        own.offset = op.pairing(lane).map_or(0, |pairing| pairing.offset);
        own.first_group = tile_groups as u32;
        tile_groups += (tile_tokens * teams.threads_a_token()).div_ceil(teams.busy_threads);
    }
    args.tile_groups = Divisor::new(tile_groups);
    let groups =
        below_limit("the number of thread groups", tokens.div_ceil(tile_tokens) * tile_groups)?;
    Ok(Launch { kernel, args: Args::Heads(args), groups })
}

fn fill_lane(args: &mut LaneArgs, lane: &Lane, teams: &Teams) -> Result<()> {
    (args.heads, args.head_size) = (lane.src.shape[2] as u32, lane.src.shape[3]);
    args.teams = Divisor::new(teams.a_token);
    args.pieces = Divisor::new(teams.pieces);
    args.team_size = Divisor::new(teams.size);
    args.eps = lane.norm.unwrap_or(0.0);
    if let Some(weight) = &lane.weight {
        (args.weight, args.weight_stride) = (weight.address, weight.strides[3]);
    }
    args.src = operand_args(&lane.src, false);
    for (args, output) in [(&mut args.out, &lane.out), (&mut args.cache, &lane.cache)] {
        if let Some(output) = output {
            *args = operand_args(output, true);
        }
    }
    args.rows = Rows::of(lane.cache.as_ref().unwrap_or(&lane.src).rows())?;
    Ok(())
}

fn fill_extras(extras: &mut Extras, op: &Heads) -> Result<()> {
    extras.listed = op.rows.as_ref().map_or(0, |rows| rows.shape[3]);
    extras.reserved_row = op.reserved_slot.unwrap_or(u64::MAX);
    if let Some(CosSin { table, negates_sines }) = op.rotation.as_ref().and_then(|all| all.cos_sin)
    {
        let (address, [.., row, element]) = (table.address, table.strides);
        let (last_row, sine_sign) =
            (table.shape[2] as u32 - 1, if negates_sines { -1.0 } else { 1.0 });
        extras.cos_sin = CosSinArgs { address, row, element, last_row, sine_sign };
    }
    extras.lanes.iter_mut().zip(&op.lanes).try_for_each(|(own, lane)| fill_lane_extras(own, lane))
}

fn fill_lane_extras(extras: &mut LaneExtras, lane: &Lane) -> Result<()> {
    extras.weight_offset = lane.style.weight_offset.unwrap_or(0.0);
    extras.remedies = remedy_args(lane.all_remedies());
    if let Some(bias) = &lane.bias {
        (extras.bias, extras.bias_stride) = (bias.address, bias.strides[3]);
    }
    if let Some(PositionScale { beta, period, shift }) = lane.position_scale {
        (extras.beta, extras.period, extras.shift) = (beta, period, shift);
    }
    let sides = [lane.cache.as_ref().or(Some(&lane.src)), lane.out.as_ref()];
    for (args, side) in extras.scales.iter_mut().zip(sides) {
        *args = side.map(scales_args).transpose()?.unwrap_or_default();
    }
    Ok(())
}

pub(super) fn remedy_args(remedies: Option<Remedies>) -> RemedyArgs {
    let Some(Remedies { balance, copies, head_size, .. }) = remedies else {
        return RemedyArgs::default();
    };
    let args = RemedyArgs {
        balance: balance.unwrap_or(0),
        head_size: head_size as u32,
        ..RemedyArgs::default()
    };
    let Some(Copies { header, lines, pitch, entries, .. }) = copies else { return args };
    RemedyArgs { header, lines, pitch, entries: Divisor::new(entries), ..args }
}

pub(super) fn scales_args(codes: &Operand) -> Result<ScalesArgs> {
    let Some(scales) = codes.scales_view() else { return Ok(ScalesArgs::default()) };
    let ([batch, token, head, group], rows) = (scales.direct_strides(), Rows::of(scales.rows())?);
    let range = codes.dtype.largest_code() * codes.scale.value();
    Ok(ScalesArgs {
        address: scales.address,
        batch,
        token,
        head,
        group,
        row: rows.stride,
        page_gap: rows.page_gap,
        range,
        inverse_range: 1.0 / range,
        least_peak: codes.quantiser.least_peak,
        least_scale: codes.quantiser.least_scale,
    })
}

pub(super) fn operand_args(operand: &Operand, is_written: bool) -> OperandArgs {
    let ([batch, token, head, element], address) = (operand.direct_strides(), operand.address);
    let factor = operand.scale.factor(is_written && !coding(operand, true).is_scaled());
    OperandArgs { address, batch, token, head, element, factor, padding: 0 }
}

pub(super) fn indices(view: &Operand) -> Indices {
    Indices { address: view.address, batch: view.strides[2], token: view.strides[3] }
}
