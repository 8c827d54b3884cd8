//! Timing for the benchmark runner.

use super::memory::Memory;
use super::{Gpu, Recording};
use crate::backend::{Engine, Timed};
use crate::error::Result;

const TIMESTAMPS: u64 = 2 * wgpu::QUERY_SIZE as u64;

/// [`Timed`], as wgpu's handles.
enum Work<'a> {
    Calls(Vec<&'a Recording>),
    Copies(Vec<[wgpu::BufferSlice<'a>; 2]>),
}

impl<'a> Work<'a> {
    fn new(work: Timed<'a>) -> Result<Self> {
        let slice = |buffer: &'a crate::Buffer<'static>| {
            let words = buffer.len.max(1).next_multiple_of(wgpu::COPY_BUFFER_ALIGNMENT);
            Memory::of(buffer)
                .map(|memory| memory.buffer.slice(buffer.address..buffer.address + words))
        };
        Ok(match work {
            Timed::Calls(calls) => {
                Self::Calls(calls.iter().map(Recording::of).collect::<Result<_>>()?)
            }
            Timed::Copies(pairs) => {
                let pairs = pairs.iter().map(|(from, to)| Ok([slice(from)?, slice(to)?]));
                Self::Copies(pairs.collect::<Result<_>>()?)
            }
        })
    }

    /// Writes the two timestamps of `queries` before and after the replays.
    fn record(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        replays: u32,
        queries: Option<&wgpu::QuerySet>,
    ) {
        let stamps = |beginning_of_pass_write_index, end_of_pass_write_index| {
            let timestamp_writes = queries.map(|query_set| wgpu::ComputePassTimestampWrites {
                query_set,
                beginning_of_pass_write_index,
                end_of_pass_write_index,
            });
            wgpu::ComputePassDescriptor { label: None, timestamp_writes }
        };
        match self {
            Self::Calls(calls) => {
                let mut pass = encoder.begin_compute_pass(&stamps(Some(0), Some(1)));
                (0..replays).flat_map(|_| calls).for_each(|call| call.record_in_pass(&mut pass));
            }
            Self::Copies(pairs) => {
                drop(encoder.begin_compute_pass(&stamps(Some(0), None)));
                for [from, to] in (0..replays).flat_map(|_| pairs) {
                    let (source, target) = (from.buffer(), to.buffer());
                    encoder.copy_buffer_to_buffer(
                        source,
                        from.offset(),
                        target,
                        to.offset(),
                        from.size(),
                    );
                }
                drop(encoder.begin_compute_pass(&stamps(None, Some(1))));
            }
        }
    }
}

impl Gpu {
    pub(super) async fn time_samples(
        &self,
        work: Timed<'_>,
        replays: u32,
        samples: u32,
    ) -> Result<Vec<f64>> {
        let work = Work::new(work)?;
        self.by_wall_clock(&work, 1).await?;
        let has_timestamps = self.device.features().contains(wgpu::Features::TIMESTAMP_QUERY);
        let mut seconds = Vec::new();
        for _ in 0..samples {
            let stamped =
                if has_timestamps { self.by_timestamps(&work, replays).await? } else { 0.0 };
            // Browsers coarsen timestamps, and some drivers skip those of an empty pass.
            seconds.push(if stamped > 0.0 {
                stamped
            } else {
                self.by_wall_clock(&work, replays).await?
            });
        }
        Ok(seconds)
    }

    async fn by_wall_clock(&self, work: &Work<'_>, replays: u32) -> Result<f64> {
        let start = web_time::Instant::now();
        self.submit(|encoder| work.record(encoder, replays, None))?;
        self.synchronize().await?;
        Ok(start.elapsed().as_secs_f64())
    }

    async fn by_timestamps(&self, work: &Work<'_>, replays: u32) -> Result<f64> {
        let descriptor =
            wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: 2 };
        let queries = self.catch(TIMESTAMPS, || self.device.create_query_set(&descriptor))?;
        let usage = wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC;
        let resolved = self.create_buffer(TIMESTAMPS, usage)?;
        let record = |encoder: &mut wgpu::CommandEncoder, staging: &wgpu::Buffer| {
            work.record(encoder, replays, Some(&queries));
            encoder.resolve_query_set(&queries, 0..2, &resolved, 0);
            encoder.copy_buffer_to_buffer(&resolved, 0, staging, 0, TIMESTAMPS);
        };
        let [start, end]: [u64; 2] =
            self.download(TIMESTAMPS, record, bytemuck::pod_read_unaligned).await?;
        Ok(end.saturating_sub(start) as f64 * f64::from(self.queue.get_timestamp_period()) * 1e-9)
    }
}
