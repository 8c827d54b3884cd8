//! Accuracy: the rotation's error against position, for kvrope and for plain f32 angles.

use kvrope::Device;
use serde::Serialize;
use tsify::{Ts, Tsify};
use wasm_bindgen::prelude::*;

use crate::model::{Model, ModelChoice};
use crate::{Engine, Result, largest_error, plain_rope};

const DECADES: i32 = 7;
const POINTS_A_DECADE: i32 = 6;
/// The consecutive positions that one point is the worst of.
const WINDOW: usize = 16;

/// The largest errors, against the reference, on inputs in [−1, 1).
#[derive(Serialize, Tsify)]
pub struct AccuracyPoint {
    position: i32,
    kvrope: f32,
    plain: f32,
}

#[wasm_bindgen]
impl Engine {
    pub async fn accuracy(&self, choice: Ts<ModelChoice>) -> Result<Vec<Ts<AccuracyPoint>>> {
        let start = |point| 10_f64.powf(f64::from(point) / f64::from(POINTS_A_DECADE)).round();
        let mut starts: Vec<_> = (0..=DECADES * POINTS_A_DECADE).map(|n| start(n) as i32).collect();
        starts.dedup();
        self.points(choice, starts).await
    }

    #[wasm_bindgen(js_name = accuracyAt)]
    pub async fn accuracy_at(
        &self,
        choice: Ts<ModelChoice>,
        position: i32,
    ) -> Result<Ts<AccuracyPoint>> {
        Ok(self.points(choice, vec![position]).await?.remove(0))
    }
}

impl Engine {
    async fn points(
        &self,
        choice: Ts<ModelChoice>,
        starts: Vec<i32>,
    ) -> Result<Vec<Ts<AccuracyPoint>>> {
        let (device, model) = (self.gpu()?, Model::new(&choice.to_rust()?)?);
        let positions: Vec<_> = starts.iter().flat_map(|&start| (start..).take(WINDOW)).collect();

        let point_len = WINDOW * model.head_size as usize;
        let mut random = fastrand::Rng::with_seed(0);
        let heads: Vec<_> =
            (0..starts.len() * point_len).map(|_| 2.0 * random.f32() - 1.0).collect();
        let exact = model.rotate(&Device::reference(), &heads, &positions).await?;
        let kvrope = model.rotate(device, &heads, &positions).await?;
        let plain = plain_rope::rotate(device, &model, &heads, &positions).await?;

        let point = |(index, position)| {
            let window = index * point_len..(index + 1) * point_len;
            let error = |all: &[f32]| largest_error(&all[window.clone()], &exact[window.clone()]);
            Ok(AccuracyPoint { position, kvrope: error(&kvrope), plain: error(&plain) }
                .into_ts()?)
        };
        starts.into_iter().enumerate().map(point).collect()
    }
}
