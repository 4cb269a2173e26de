//! The ops that carry one row into later ones.

use super::{Matrix, Normalised, Parameters, Pullback, add, dot, sigmoid, silu, softmax, zeros_like};
use crate::{AttentionSpec, Recurrence, WeightId};

pub(super) fn attention<'a>(
    [q, k, v]: [Matrix; 3],
    parameters: &Parameters,
    spec: AttentionSpec,
) -> (Matrix, Pullback<'a>) {
    let heads = spec.heads;
    let scale = f64::from(spec.scale);
    let columns = move |head: usize| head * heads.dim..(head + 1) * heads.dim;
    // Each row and head, with the columns of its query and those of its keys and values.
    let queries = move |rows: usize| {
        (0..rows).flat_map(move |row| (0..heads.query).map(move |at| (row, columns(at), columns(at / heads.group()))))
    };
    let (mut y, mut shares) = (zeros_like(&q), Vec::new());
    for (row, own, kv) in queries(q.len()) {
        let first = spec.first_visible(row);
        let scores = k[first..=row].iter().map(|k| scale * dot(&q[row][own.clone()], &k[kv.clone()]));
        let sink = spec.sinks.map(|id| parameters.weights[id.index()][own.start / heads.dim]);
        let share = softmax(&scores.chain(sink).collect::<Vec<_>>());
        share.iter().zip(&v[first..=row]).for_each(|(&share, v)| add(&mut y[row][own.clone()], share, &v[kv.clone()]));
        shares.push(share);
    }
    let pullback = move |dy: &Matrix, total: &mut Parameters| {
        let [mut dq, mut dk, mut dv] = [&q, &k, &v].map(zeros_like);
        for ((row, own, kv), share) in queries(q.len()).zip(shares) {
            let (dy, first) = (&dy[row][own.clone()], spec.first_visible(row));
            let dshare: Vec<_> = v[first..=row].iter().map(|v| dot(dy, &v[kv.clone()])).collect();
            let mean = dot(&share, &dshare);
            for (seen, (&share, dshare)) in (first..).zip(share.iter().zip(&dshare)) {
                let dscore = scale * share * (dshare - mean);
                add(&mut dv[seen][kv.clone()], share, dy);
                add(&mut dk[seen][kv.clone()], dscore, &q[row][own.clone()]);
                add(&mut dq[row][own.clone()], dscore, &k[seen][kv.clone()]);
            }
            if let Some(id) = spec.sinks {
                total.weights[id.index()][own.start / heads.dim] -= share[dshare.len()] * mean;
            }
        }
        vec![dq, dk, dv]
    };
    (y, Box::new(pullback))
}

pub(super) fn convolution(x: Matrix, parameters: &Parameters, id: WeightId) -> (Matrix, Pullback<'_>) {
    let (taps, rows, width) = (&parameters.weights[id.index()], x.len(), x[0].len());
    let count = taps.len() / width;
    // Each product, as the result's row, its column, the input's row and the tap.
    let terms = (0..rows).flat_map(move |row| {
        (0..width).flat_map(move |column| {
            (0..count.min(row + 1)).map(move |back| (row, column, row - back, (column + 1) * count - 1 - back))
        })
    });
    let mut sums = zeros_like(&x);
    for (row, column, from, tap) in terms.clone() {
        sums[row][column] += taps[tap] * x[from][column];
    }
    let y = sums.iter().map(|sums| sums.iter().map(|&sum| silu(sum).0).collect()).collect();
    let pullback = move |dy: &Matrix, total: &mut Parameters| {
        let mut dx = zeros_like(&x);
        for (row, column, from, tap) in terms {
            let dsum = dy[row][column] * silu(sums[row][column]).1;
            dx[from][column] += dsum * taps[tap];
            total.weights[id.index()][tap] += dsum * x[from][column];
        }
        vec![dx]
    };
    (y, Box::new(pullback))
}

/// What one value head made of one row.
struct Update {
    query: Normalised,
    key: Normalised,
    /// The natural log of the factor that the state was multiplied by.
    log_decay: f64,
    strength: f64,
    /// The state after that, with a row for each value dimension.
    decayed: Matrix,
    /// The value, less what that state recalled for the key.
    error: Vec<f64>,
}

pub(super) fn delta(
    [qkv, a, b]: [Matrix; 3],
    parameters: &Parameters,
    ids: [WeightId; 2],
    shape: Recurrence,
) -> (Matrix, Pullback<'_>) {
    let [log_rate, step_bias] = ids.map(|id| &parameters.weights[id.index()]);
    let Recurrence { value_heads, key_dim, value_dim, .. } = shape;
    let scale = (key_dim as f64).sqrt().recip();
    // Where a head's query, key and value start.
    let starts = move |head: usize| {
        let query = shape.key_head(head) * key_dim;
        (query, shape.key_column() + query, shape.value_column() + head * value_dim)
    };
    let (mut y, mut updates) = (vec![Vec::new(); qkv.len()], Vec::new());
    for head in 0..value_heads {
        let ((q, k, v), mut state) = (starts(head), vec![vec![0.0; key_dim]; value_dim]);
        for (row, x) in qkv.iter().enumerate() {
            let [query, key] = [q, k].map(|at| Normalised::new(&x[at..][..key_dim], 1, Recurrence::NORM_EPS.into()));
            let step = a[row][head] + step_bias[head];
            let log_decay = -log_rate[head].exp() * (step.max(0.0) + (-step.abs()).exp().ln_1p());
            state.iter_mut().flatten().for_each(|s| *s *= log_decay.exp());
            let (decayed, strength) = (state.clone(), sigmoid(b[row][head]));
            let error: Vec<_> = state.iter().zip(&x[v..]).map(|(s, v)| v - dot(s, &key.value)).collect();
            state.iter_mut().zip(&error).for_each(|(s, error)| add(s, strength * error, &key.value));
            y[row].extend(state.iter().map(|s| scale * dot(s, &query.value)));
            updates.push(Update { query, key, log_decay, strength, decayed, error });
        }
    }
    let pullback = move |dy: &Matrix, total: &mut Parameters| {
        let [mut dqkv, mut da, mut db] = [&qkv, &a, &b].map(zeros_like);
        for (head, updates) in updates.chunks(qkv.len()).enumerate() {
            let ((q, k, v), mut dstate) = (starts(head), vec![vec![0.0; key_dim]; value_dim]);
            for (row, Update { query, key, log_decay, strength, decayed, error }) in updates.iter().enumerate().rev() {
                let (mut dquery, mut dkey, mut dlog_decay) = (vec![0.0; key_dim], vec![0.0; key_dim], 0.0);
                for (i, dstate) in dstate.iter_mut().enumerate() {
                    let (dy, change) = (scale * dy[row][head * value_dim + i], strength * error[i]);
                    add(&mut dquery, dy, &decayed[i]);
                    add(&mut dquery, dy * change, &key.value);
                    add(dstate, dy, &query.value);

                    let derror = strength * dot(dstate, &key.value);
                    db[row][head] += derror * error[i] * (1.0 - strength);
                    dqkv[row][v + i] = derror;
                    add(&mut dkey, change, dstate);
                    add(&mut dkey, -derror, &decayed[i]);
                    add(dstate, -derror, &key.value);

                    dlog_decay += dot(dstate, &decayed[i]);
                    dstate.iter_mut().for_each(|ds| *ds *= log_decay.exp());
                }
                query.pull_back(&dquery, &mut dqkv[row][q..]);
                key.pull_back(&dkey, &mut dqkv[row][k..]);
                da[row][head] = -dlog_decay * log_rate[head].exp() * sigmoid(a[row][head] + step_bias[head]);
                total.weights[ids[0].index()][head] += dlog_decay * log_decay;
                total.weights[ids[1].index()][head] += da[row][head];
            }
        }
        vec![dqkv, da, db]
    };
    (y, Box::new(pullback))
}
