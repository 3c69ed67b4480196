AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: A durable function that uses six cores. See docs/deploying.md.

Resources:
  Function:
    Type: AWS::Serverless::Function
    Properties:
      FunctionName: !Ref AWS::StackName
      CodeUri: ../../dist/function.zip
      Handler: fan_out.handler
      # These two and the Handler must be what durable build printed.
      Runtime: python3.13
      Architectures: [arm64]
      MemorySize: 10240 # Lambda gives one core for each 1,769 MB
      Timeout: 1800 # one invocation; a map carries on in the next
      DurableConfig:
        ExecutionTimeout: 86400 # the whole execution
        RetentionPeriodInDays: 7
      AutoPublishAlias: live # a running execution stays on the version that started it
      RecursiveLoop: Allow # or Lambda ends a chain of continue_as_new or recurse at about 16
      Role: !GetAtt Role.Arn
      LoggingConfig:
        LogFormat: JSON
        LogGroup: !Ref Logs

  Logs:
    Type: AWS::Logs::LogGroup
    Properties:
      RetentionInDays: 14

  Role:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: lambda.amazonaws.com }
            Action: sts:AssumeRole
      Policies:
        - PolicyName: durable
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action:
                  - lambda:CheckpointDurableExecution
                  - lambda:GetDurableExecutionState
                  - lambda:InvokeFunction # for dp.Lambdas, recurse, spawn and continue_as_new
                  - lambda:GetDurableExecution # to check a run whose name Lambda says is taken
                Resource: !Sub arn:${AWS::Partition}:lambda:${AWS::Region}:${AWS::AccountId}:function:${AWS::StackName}:*
              - Effect: Allow
                Action: lambda:ListDurableExecutionsByFunction # to find that run
                Resource:
                  - !Sub arn:${AWS::Partition}:lambda:${AWS::Region}:${AWS::AccountId}:function:${AWS::StackName}
                  - !Sub arn:${AWS::Partition}:lambda:${AWS::Region}:${AWS::AccountId}:function:${AWS::StackName}:*
              - Effect: Allow
                Action: [logs:CreateLogStream, logs:PutLogEvents]
                Resource: !GetAtt Logs.Arn

Outputs:
  Alias:
    Value: !Ref Function.Alias
