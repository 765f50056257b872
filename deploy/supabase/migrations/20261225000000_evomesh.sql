-- evomesh's record. It applies to an empty project and to one with PMOVES's tables, keeps all rows, and can be repeated.

create table if not exists public.agentgym_training_runs (
  id uuid primary key default gen_random_uuid(),
  run_id text not null unique,
  config jsonb not null default '{}',
  status text not null default 'pending',
  current_epoch integer default 0,
  total_epochs integer,
  checkpoint_path text,
  final_reward double precision,
  mean_reward double precision,
  std_reward double precision,
  started_at timestamptz,
  completed_at timestamptz,
  created_at timestamptz not null default now(),
  updated_at timestamptz not null default now(),
  error_message text,
  exit_code integer
);
alter table public.agentgym_training_runs alter column id set default gen_random_uuid();

create table if not exists public.agentgym_trajectories (
  id uuid primary key default gen_random_uuid(),
  session_id uuid not null unique,
  trajectory_data jsonb not null,
  event_count integer default 0,
  task_type text,
  environment text,
  agent_id text,
  published_to_hf boolean default false,
  hf_dataset_id text,
  hf_repo_url text,
  created_at timestamptz not null default now(),
  updated_at timestamptz not null default now()
);

create table if not exists public.agentgym_events (
  id uuid primary key default gen_random_uuid(),
  event_type text not null,
  payload jsonb not null
);
alter table public.agentgym_events add column if not exists event_id uuid;
alter table public.agentgym_events add column if not exists correlation_id text;
alter table public.agentgym_events add column if not exists created_at timestamptz default now();
-- It makes writing an event twice harmless.
create unique index if not exists agentgym_events_event_id_key on public.agentgym_events (event_id);

create table if not exists public.agentgym_publications (
  id uuid primary key,
  run_id text,
  dataset_id text,
  repo_url text,
  trajectory_count integer,
  model_id text,
  model_url text,
  hf_id text,
  revision text,
  gate jsonb,
  created_at timestamptz not null default now()
);

-- Only the service role gets in. It bypasses row security, so no policy is needed.
alter table public.agentgym_training_runs enable row level security;
alter table public.agentgym_trajectories enable row level security;
alter table public.agentgym_events enable row level security;
alter table public.agentgym_publications enable row level security;

revoke all on public.agentgym_publications from anon, authenticated;
grant select, insert, update
  on public.agentgym_training_runs, public.agentgym_trajectories, public.agentgym_events, public.agentgym_publications
  to service_role;

-- An older table may number its rows from a sequence.
do $$
declare
  counter text;
begin
  for counter in
    select pg_get_serial_sequence('public.agentgym_events', attname) from pg_attribute
    where attrelid = 'public.agentgym_events'::regclass and attnum > 0 and not attisdropped
  loop
    if counter is not null then
      execute format('grant usage on sequence %s to service_role', counter);
    end if;
  end loop;
end $$;

notify pgrst, 'reload schema';
